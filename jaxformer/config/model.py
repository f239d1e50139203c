"""The architecture: every variant of the block is a field of `ModelConfig`."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from jaxformer.config import registry
from jaxformer.config.layers import layer_configs
from jaxformer.config.schema import Count, Natural, Options, Positive, Probability, section
from jaxformer.errors import InputError

if TYPE_CHECKING:
    OptionsLike = Mapping[str, Any]
else:
    OptionsLike = Options

GATED = ("swiglu", "geglu")


@section
class RopeScaling:
    """Stretches RoPE to a longer context: every frequency (linear) or the low ones (llama3)."""

    kind: Literal["linear", "llama3"]
    factor: Positive
    original_max_len: Count = 8192
    low_frequency_factor: Positive = 1.0
    high_frequency_factor: Positive = 4.0


@section
class ModelConfig:
    """Sizes and switches of a Transformer. The defaults are the classic 1.9M-parameter model.

    A field that is None is derived from the others when used. docs/config.md explains each.
    """

    # Sizes
    vocab_size: Count = 312
    max_len: Count = 128
    width: Count = 192
    layers: Count = 4

    # The block, and how layers differ: overrides for the first few, then ones that repeat
    block: str = "standard"
    first_layers: tuple[OptionsLike, ...] = ()
    layer_pattern: tuple[OptionsLike, ...] = ()

    # Attention
    attention: str = "standard"
    heads: Count = 6
    kv_heads: Count | None = None
    head_dim: Count | None = None
    scale_attention: bool = True
    qk_norm: bool = False
    window: Count | None = None

    # Positions
    position: str = "learned"
    rope_base: Positive = 10_000.0
    rope_scaling: RopeScaling | None = None
    sinusoid_layout: Literal["interleaved", "halves"] = "interleaved"
    relative_buckets: Count = 32
    relative_max_distance: Count = 128

    # Norms and the residual stream
    norm: str = "layernorm"
    norm_placement: Literal["pre", "post"] = "pre"
    norm_eps: Positive = 1e-5
    embedding_norm: bool = False
    final_norm: bool | None = None
    residual: bool = True

    # Feed-forward
    ffn: str = "gelu"
    ffn_width: Count | None = None

    # Biases: `bias` decides wherever the other three are None
    bias: bool = True
    qkv_bias: bool | None = None
    ffn_bias: bool | None = None
    head_bias: bool | None = None

    # Embeddings and the head
    tie_embeddings: bool = False
    scale_embeddings: bool = False
    logit_scale: Positive = 1.0

    # Encoder and Classifier only
    pooling: Literal["mean", "first"] = "mean"
    pooler: bool = False
    token_types: Natural = 0

    # Seq2Seq only: where the decoder differs from the encoder
    decoder_layers: Count | None = None
    decoder_heads: Count | None = None
    decoder_ffn_width: Count | None = None
    decoder_vocab_size: Count | None = None

    # Training
    dropout: Probability = 0.0
    attention_dropout: Probability = 0.0
    init_std: Positive | None = None
    zero_init: bool = False

    # Settings of registered variants
    options: OptionsLike = dataclasses.field(default_factory=Options)

    def __post_init__(self) -> None:
        for kind in registry.MODEL_KINDS:
            registry.check_name(kind, getattr(self, kind))
        for key, heads in (("heads", self.heads), ("decoder_heads", self.decoder_heads)):
            if heads is not None:
                self._check_heads(key, heads)
        if self.position == "relative" and not (
            2 <= self.relative_buckets // 2 < self.relative_max_distance
        ):
            raise InputError(
                "model.relative_buckets must be at least 4 and below twice "
                f"model.relative_max_distance ({self.relative_max_distance})."
            )
        if self.zero_init and not self.residual:
            raise InputError(
                "model.zero_init with model.residual=false makes every block output zero, so "
                "nothing could be learned. Set model.zero_init=false."
            )
        if self.first_layers or self.layer_pattern:
            layer_configs(self)

    def _check_heads(self, key: str, heads: int) -> None:
        if self.head_dim is None and self.width % heads:
            fitting = [str(n) for n in range(1, min(self.width, 64) + 1) if self.width % n == 0]
            raise InputError(
                f"model.{key} ({heads}) does not divide model.width ({self.width}). "
                f"Use one of {', '.join(fitting)}, or set model.head_dim."
            )
        if heads % (self.kv_heads or heads):
            raise InputError(
                f"model.kv_heads ({self.kv_heads}) does not divide model.{key} ({heads}). "
                "Each key and value serves a whole number of query heads; change one of them."
            )
        size = self.head_dim or self.width // heads
        if self.position == "rope" and size % 2:
            raise InputError(
                f"RoPE rotates pairs of features, but each head has {size}. "
                "Set an even model.head_dim."
            )

    @classmethod
    def original(cls, **changes: Any) -> Self:
        """The 2017 design: sinusoidal positions, post-norm LayerNorm, ReLU."""
        design: dict[str, Any] = {
            "position": "sinusoidal",
            "norm_placement": "post",
            "ffn": "relu",
            "scale_embeddings": True,
        }
        return cls(**(design | changes))

    @classmethod
    def modern(cls, **changes: Any) -> Self:
        """The Llama and Qwen design: RoPE, pre-norm RMSNorm, SwiGLU, shared keys and values."""
        heads = changes.get("heads", cls().heads)
        group = next((n for n in range(2, heads + 1) if heads % n == 0), 1)
        design: dict[str, Any] = {
            "position": "rope",
            "norm": "rmsnorm",
            "ffn": "swiglu",
            "bias": False,
            "kv_heads": heads // group,
        }
        return cls(**(design | changes))

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def resolved_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def resolved_head_dim(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def resolved_ffn_width(self) -> int:
        # Two thirds keeps the three matrices of a gated layer as large as the usual two.
        return self.ffn_width or (8 * self.width // 3 if self.ffn in GATED else 4 * self.width)

    @property
    def has_final_norm(self) -> bool:
        return self.norm_placement == "pre" if self.final_norm is None else self.final_norm

    def has_bias(self, part: Literal["qkv", "ffn", "head"]) -> bool:
        """Whether that part's projections have a bias."""
        chosen = getattr(self, f"{part}_bias")
        return self.bias if chosen is None else chosen

    def for_decoder(self) -> Self:
        """The config of a Seq2Seq model's decoder."""
        return self.replace(
            layers=self.decoder_layers or self.layers,
            heads=self.decoder_heads or self.heads,
            ffn_width=self.decoder_ffn_width or self.ffn_width,
            vocab_size=self.decoder_vocab_size or self.vocab_size,
        )
