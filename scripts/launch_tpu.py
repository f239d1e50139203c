"""`jaxformer launch`, under its older name. docs/tpu.md is the guide."""

import sys

from jaxformer.cli import build_app
from jaxformer.launch.scripts import FOLDER

__all__ = ["FOLDER", "main"]


def main(arguments: list[str]) -> int:
    """Returns the exit status: 2 for a mistake, 1 for a command that failed."""
    try:
        build_app()(["launch", *arguments], prog_name="jaxformer")
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
