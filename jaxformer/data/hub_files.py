"""Finds the files of a model or tokenizer, in a local folder or on the Hugging Face Hub."""

import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxformer.errors import InputError
from jaxformer.paths import is_bucket, mirror

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def resolve(name_or_folder: str | os.PathLike[str], patterns: Iterable[str]) -> Path:
    """A local folder as it is, or a hub repository's files that match `patterns`, fetched once."""
    name = os.fspath(name_or_folder)
    if is_bucket(name):
        return mirror.local_folder(name, patterns)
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
    except Exception as error:
        # The client wraps some failures, and lets those of its HTTP library through.
        library = type(error).__module__.startswith(("httpx", "httpcore", "huggingface_hub"))
        if not (library or isinstance(error, OSError)):
            raise
        raise InputError(_explain(name, error)) from None


def _explain(name: str, error: Exception) -> str:
    """Why a download failed, with the advice that suits that cause."""
    from huggingface_hub import constants, errors

    cause = error if hasattr(error, "response") else error.__cause__ or error
    response: Any = getattr(cause, "response", None)
    status = getattr(response, "status_code", None)
    about_the_model = status and re.search(r"/api/models/(?!.*/tree/)", str(response.request.url))
    if isinstance(cause, errors.RepositoryNotFoundError) or (status == 404 and about_the_model):
        return (
            f"{name} is neither a folder here nor a model on the Hugging Face Hub. Check the "
            "spelling; for a private model, run `hf auth login`."
        )
    start = f"{name} is not a folder here, and"
    elsewhere = "download it elsewhere and give its folder"
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return (
            f"{start} HF_HUB_OFFLINE forbids fetching it over the network. Unset that variable, "
            f"or {elsewhere}."
        )
    if status:
        advice = "Try again later"
        if status == 401:
            advice = "Run `hf auth login` with a valid token"
        elif status == 403:
            advice = "Check that your token, and any proxy or mirror, allow this model"
        elif status == 404:
            advice = "The model exists, but one of its files is missing there. Try again later"
        return (
            f"{start} {constants.ENDPOINT} answered the request for it with status {status}. "
            f"{advice}, or {elsewhere}."
        )
    if isinstance(cause, OSError) and (cause.filename or cause.errno == errno.ENOSPC):
        return (
            f"{name} could not be stored in {constants.HF_HUB_CACHE} ({cause.strerror}). Set "
            "HF_HUB_CACHE to a folder that can be written and has room."
        )
    detail = (str(cause).strip() or type(cause).__name__).splitlines()[0]
    return (
        f"{start} {constants.ENDPOINT} could not be reached ({detail}). Check the network and "
        f"any proxy, or {elsewhere}."
    )
