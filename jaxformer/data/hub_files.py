"""Finds the files of a model or tokenizer, in a local folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxformer.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def resolve(name_or_folder: str | os.PathLike[str], patterns: Iterable[str]) -> Path:
    """A local folder as it is, or a hub repository's files that match `patterns`, fetched once."""
    name = os.fspath(name_or_folder)
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{name} is a file. Give the folder that holds it.")
    if not isinstance(name_or_folder, str) or not _HUB_NAME.fullmatch(name):
        raise InputError(f"There is no folder {name}. Check the path.")
    return _download(name, list(patterns))


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class PatientBar(tqdm):
        """Stays away when the files are cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=PatientBar))
    except errors.HFValidationError:
        raise InputError(f"There is no folder {name}. Check the path.") from None
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated on the Hugging Face Hub. Accept its terms on its page, "
            "then run `hf auth login`."
        ) from None
    except (OSError, errors.HfHubHTTPError) as error:
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise InputError(
                f"{name} is neither a folder here nor a model on the Hugging Face Hub. Check the "
                "spelling; for a private model, run `hf auth login`."
            ) from None
        raise InputError(
            f"{name} is not a folder here, and it could not be fetched from the Hugging Face Hub "
            f"({str(error.__cause__ or error).strip().splitlines()[0]}). Check the spelling and "
            "the network, or download it elsewhere and give its folder."
        ) from None
