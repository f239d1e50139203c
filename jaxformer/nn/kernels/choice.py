"""Which kernel computes an attention call, and why."""

import contextlib
import contextvars
from collections.abc import Iterator

from jaxformer.errors import InputError, suggest
from jaxformer.nn.kernels import cudnn, splash
from jaxformer.nn.kernels.spec import AttentionSpec

KERNELS = ("auto", "reference", "blockwise", "cudnn", "splash")

# Below one tile of 128 tokens, a fused kernel would mostly compute padding.
FUSED_FROM = 128
# At 1,024 tokens the reference path keeps 4 MiB of scores for each head of each row and layer,
# which for heads of 64 is more than all the block's other activations together.
BLOCKWISE_FROM = 1024

_NATIVE = {"tpu": "splash", "gpu": "cudnn"}
_HARDWARE = {"splash": "a TPU", "cudnn": "an NVIDIA GPU"}

planned: contextvars.ContextVar[list[tuple[str, str]] | None]
planned = contextvars.ContextVar("planned", default=None)


def choose(spec: AttentionSpec, wanted: str) -> tuple[str, str]:
    """The kernel for `spec` and the reason. A named kernel that cannot do it is an error."""
    if wanted != "auto":
        require(wanted, _refusal(wanted, spec))
        return wanted, "asked for by name"
    native, reasons = _NATIVE.get(spec.platform), []
    if native:
        refusal = _refusal(native, spec)
        if not refusal and min(spec.queries, spec.keys) < FUSED_FROM:
            refusal = f"it gains nothing below {FUSED_FROM} tokens"
        if not refusal:
            return native, f"the fused kernel for {_HARDWARE[native]}"
        reasons.append(f"not {native}, since {refusal}")
    if spec.queries * spec.keys >= BLOCKWISE_FROM**2:
        name, reason = "blockwise", f"from {BLOCKWISE_FROM:,} tokens, scores are not kept"
    else:
        name, reason = "reference", f"below {BLOCKWISE_FROM:,} tokens, all scores fit in memory"
    return name, "; ".join([*reasons, reason])


def require(kernel: str, refusal: str | None) -> None:
    """Raises if `kernel` is unknown, or is a named fused kernel and there is a `refusal`."""
    if kernel not in KERNELS:
        raise InputError(f"There is no attention kernel {kernel!r}. {suggest(kernel, KERNELS)}")
    if refusal and kernel not in ("auto", "reference"):
        raise InputError(
            f"The {kernel} attention kernel cannot be used: {refusal}. "
            "Set runtime.kernel=auto, which picks one that can."
        )


def _refusal(kernel: str, spec: AttentionSpec) -> str | None:
    if kernel not in _HARDWARE:
        return None
    if _NATIVE.get(spec.platform) != kernel:
        return f"it needs {_HARDWARE[kernel]}, and this is a {spec.platform.upper()}"
    return spec.beyond_fused() or (splash if kernel == "splash" else cudnn).refusal(spec)


@contextlib.contextmanager
def planning() -> Iterator[list[tuple[str, str]]]:
    """Within this, an attention call only adds its kernel and the reason to the list."""
    choices: list[tuple[str, str]] = []
    token = planned.set(choices)
    try:
        yield choices
    finally:
        planned.reset(token)
