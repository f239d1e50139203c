"""Looking inside a model: its activations, its silent faults and its costs."""

from typing import Any

from jaxformer.analysis.tracing import trace

__all__ = ["check", "coordinate_check", "trace"]


def __getattr__(name: str) -> Any:
    # On first use, so that a training run can count its costs without loading the checks.
    if name in ("check", "coordinate_check"):
        from jaxformer.analysis import checks

        return getattr(checks, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
