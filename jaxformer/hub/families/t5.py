"""T5 1.0, and the gated 1.1 of Flan-T5: relative positions, RMSNorm, no biases."""

from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.family import (
    GATED,
    PLAIN,
    Family,
    Json,
    Link,
    Table,
    blocks,
    read_activation,
    write_activation,
)
from jaxformer.models import Seq2Seq

# "gated-gelu" has always meant the tanh form, though "gelu" alone means the exact one.
_FFN = PLAIN | {"gated-gelu": "geglu"} | {f"gated-{name}": ours for name, ours in GATED.items()}


def read(settings: Json, stored: Container[str] | None) -> Json:
    tied = settings["tie_word_embeddings"]
    # transformers 5 saves every T5 as tied, with this key to say whether it once was.
    scaled = settings.get("scale_decoder_outputs", tied)
    return {
        "vocab_size": settings["vocab_size"],
        "max_len": settings["n_positions"],
        "width": settings["d_model"],
        "layers": settings["num_layers"],
        "decoder_layers": settings["num_decoder_layers"],
        "heads": settings["num_heads"],
        "head_dim": settings["d_kv"],
        "scale_attention": False,
        "position": "relative",
        "relative_buckets": settings["relative_attention_num_buckets"],
        "relative_max_distance": settings["relative_attention_max_distance"],
        "norm": "rmsnorm",
        "norm_eps": settings["layer_norm_epsilon"],
        "ffn": _read_ffn(settings),
        "ffn_width": settings["d_ff"],
        "bias": False,
        "tie_embeddings": tied and (scaled or stored is not None),
        "logit_scale": settings["d_model"] ** -0.5 if scaled else 1.0,
        "dropout": settings["dropout_rate"],
        "attention_dropout": settings["dropout_rate"],
    }


def _read_ffn(settings: Json) -> str:
    if "dense_act_fn" not in settings:
        return read_activation(settings, "feed_forward_proj", _FFN)
    gated = settings.get("is_gated_act", settings["feed_forward_proj"].startswith("gated-"))
    return read_activation(settings, "dense_act_fn", GATED if gated else PLAIN)


def write(config: ModelConfig) -> Json:
    return {
        "vocab_size": config.vocab_size,
        "n_positions": config.max_len,
        "d_model": config.width,
        "num_layers": config.layers,
        "num_decoder_layers": config.for_decoder().layers,
        "num_heads": config.heads,
        "d_kv": config.resolved_head_dim,
        "layer_norm_epsilon": config.norm_eps,
        "feed_forward_proj": write_activation(config, _FFN),
        "d_ff": config.resolved_ffn_width,
        "tie_word_embeddings": config.tie_embeddings,
        "dropout_rate": config.dropout,
    } | (
        {
            "relative_attention_num_buckets": config.relative_buckets,
            "relative_attention_max_distance": config.relative_max_distance,
        }
        if config.position == "relative"
        else {}
    )


def table(config: ModelConfig) -> Table:
    def attention(ours: str, index: int, theirs: str) -> dict[str, str]:
        parts = ("query", "key", "value", "out")
        rows = {f"{ours}/{part}": f"{index}.{theirs}.{part[0]}" for part in parts}
        return rows | {f"{ours}_norm": f"{index}.layer_norm"}

    def ffn(index: int) -> dict[str, str]:
        up = "wi_1" if config.ffn in GATED.values() else "wi"
        parts = {"gate": "wi_0", "up": up, "down": "wo"}
        rows = {f"ffn/{ours}": f"{index}.DenseReluDense.{theirs}" for ours, theirs in parts.items()}
        return rows | {"ffn_norm": f"{index}.layer_norm"}

    own = attention("attention", 0, "SelfAttention")
    cross = attention("cross_attention", 1, "EncDecAttention")
    rows: dict[str, str | Link] = {
        "embedding": "encoder.embed_tokens",
        "target_embedding": "decoder.embed_tokens",
        "head": "lm_head",
    }
    for stack, layer in (("encoder", own | ffn(1)), ("decoder", own | cross | ffn(2))):
        rows |= blocks(stack, f"{stack}.block.{{}}.layer", layer)
        rows[f"{stack}/position"] = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        rows[f"{stack}/final_norm"] = f"{stack}.final_layer_norm"
    return rows


FAMILY = Family(
    model_type="t5",
    title="T5",
    architectures=dict.fromkeys(
        ("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"), Seq2Seq
    ),
    defaults={
        "vocab_size": 32128,
        "n_positions": 512,
        "d_model": 512,
        "num_layers": 6,
        "num_decoder_layers": None,
        "num_heads": 8,
        "d_kv": 64,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "d_ff": 2048,
        "tie_word_embeddings": True,
        "dropout_rate": 0.1,
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    read=read,
    write=write,
    table=table,
    shared="shared",
    unused=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
    any_heads=True,
)
