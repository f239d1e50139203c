"""Which kernel computes an attention call, and why."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxformer.config import ModelConfig, RuntimeConfig
from jaxformer.config.registry import registered
from jaxformer.errors import InputError, suggest
from jaxformer.nn.axes import platform
from jaxformer.nn.kernels import cudnn, splash
from jaxformer.nn.kernels.spec import AttentionSpec
from jaxformer.nn.positions import position_module

KERNELS = ("auto", "reference", "blockwise", "cudnn", "splash")

# Below one tile of 128 tokens, a fused kernel would mostly compute padding.
FUSED_FROM = 128
# At 1,024 tokens the reference path keeps 4 MiB of scores for each head of each row and layer,
# which for heads of 64 is more than all the block's other activations together.
BLOCKWISE_FROM = 1024

_NATIVE = {"tpu": "splash", "gpu": "cudnn"}
_HARDWARE = {"splash": "a TPU", "cudnn": "an NVIDIA GPU"}
_OWN_ATTENTION = "a fused kernel never stands in for the registered attention {!r}"


def choose(spec: AttentionSpec, wanted: str) -> tuple[str, str]:
    """The kernel for `spec` and the reason. A named kernel that cannot do it is an error."""
    if wanted != "auto":
        require(wanted, _refusal(wanted, spec))
        return wanted, "asked for by name"
    native, reasons = _NATIVE.get(platform()), []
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
    if _NATIVE.get(platform()) != kernel:
        return f"it needs {_HARDWARE[kernel]}, and this is a {platform().upper()}"
    return spec.beyond_fused() or (splash if kernel == "splash" else cudnn).refusal(spec)


def block_runtime(config: ModelConfig, runtime: RuntimeConfig, plain: bool) -> RuntimeConfig:
    """The runtime for a block's attention. `plain` is for decoding and tracing, never fused."""
    if plain:
        return dataclasses.replace(runtime, kernel="reference")
    if registered("attention", config.attention):
        require(runtime.kernel, _OWN_ATTENTION.format(config.attention))
    return runtime


def planned_kernel(
    config: ModelConfig,
    runtime: RuntimeConfig,
    length: int,
    *,
    causal: bool,
    segments: bool = False,
    padded: bool = False,
    train: bool = True,
) -> tuple[str, str]:
    """The kernel that self-attention over `length` tokens will use, and the reason.

    Call it under the run's mesh. It compiles nothing, and raises as the model itself would.
    """
    from jaxformer.nn.block import compute_dtype  # The block imports this package.

    if registered("attention", config.attention):
        reason = _OWN_ATTENTION.format(config.attention)
        require(runtime.kernel, reason)
        return "reference", reason
    spec = AttentionSpec(
        queries=length,
        keys=length,
        dim=config.resolved_head_dim,
        value_dim=config.resolved_head_dim,
        dtype=compute_dtype(runtime),
        mesh=jax.sharding.get_abstract_mesh(),
        causal=causal,
        window=config.window,
        padded=padded,
        segments=segments,
        bias=_has_bias(config, causal),
        dropout=train and config.attention_dropout > 0,
    )
    return choose(spec, runtime.kernel)


def _has_bias(config: ModelConfig, causal: bool) -> bool:
    """Asks the position module itself, which may be a user's."""

    def bias() -> jax.Array | None:
        index = jnp.zeros((1, 1), jnp.int32)
        module = position_module(config, causal)
        return module.init_with_output(jax.random.key(0), index, index, method="signal")[0].bias

    return jax.eval_shape(bias) is not None
