"""BART: a post-norm encoder-decoder with learned positions and a norm on the embeddings."""

from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.family import (
    Family,
    Json,
    Link,
    Table,
    blocks,
    read_activation,
    write_activation,
)
from jaxformer.models import Seq2Seq


def read(settings: Json, stored: Container[str] | None) -> Json:
    return {
        "vocab_size": settings["vocab_size"],
        "max_len": settings["max_position_embeddings"],
        "width": settings["d_model"],
        "layers": settings["encoder_layers"],
        "heads": settings["encoder_attention_heads"],
        "ffn_width": settings["encoder_ffn_dim"],
        "decoder_layers": settings["decoder_layers"],
        "decoder_heads": settings["decoder_attention_heads"],
        "decoder_ffn_width": settings["decoder_ffn_dim"],
        "norm_placement": "post",
        "embedding_norm": True,
        "ffn": read_activation(settings, "activation_function"),
        # transformers takes an absent one as zeros.
        "head_bias": stored is None or "final_logits_bias" in stored,
        "tie_embeddings": settings["tie_word_embeddings"],
        "scale_embeddings": settings["scale_embedding"],
        "dropout": settings["dropout"],
        "attention_dropout": settings["attention_dropout"],
        "init_std": settings["init_std"],
    }


def write(config: ModelConfig) -> Json:
    decoder = config.for_decoder()
    return {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_len,
        "d_model": config.width,
        "encoder_layers": config.layers,
        "encoder_attention_heads": config.heads,
        "encoder_ffn_dim": config.resolved_ffn_width,
        "decoder_layers": decoder.layers,
        "decoder_attention_heads": decoder.heads,
        "decoder_ffn_dim": decoder.resolved_ffn_width,
        "activation_function": write_activation(config),
        "tie_word_embeddings": config.tie_embeddings,
        "scale_embedding": config.scale_embeddings,
        "dropout": config.dropout,
        "attention_dropout": config.attention_dropout,
        "init_std": config.init_std or 0.02,
        "forced_eos_token_id": None,  # The default would replace the last token of a cut output.
    }


def table(config: ModelConfig) -> Table:
    layer = {"ffn/up": "fc1", "ffn/down": "fc2", "ffn_norm": "final_layer_norm"}
    for ours, theirs in (("attention", "self_attn"), ("cross_attention", "encoder_attn")):
        parts = {"query": "q", "key": "k", "value": "v", "out": "out"}
        layer |= {f"{ours}/{part}": f"{theirs}.{short}_proj" for part, short in parts.items()}
        layer[f"{ours}_norm"] = f"{theirs}_layer_norm"
    rows: dict[str, str | Link] = {
        "embedding": "model.encoder.embed_tokens",
        "target_embedding": "model.decoder.embed_tokens",
        "head": "lm_head",
        "head/bias": Link("final_logits_bias", whole=True, unit_axis=0),
    }
    for stack in ("encoder", "decoder"):
        rows |= blocks(stack, f"model.{stack}.layers.{{}}", layer)
        rows[f"{stack}/position"] = Link(f"model.{stack}.embed_positions", offset=2)
        rows[f"{stack}/embedding_norm"] = f"model.{stack}.layernorm_embedding"
    return rows


FAMILY = Family(
    model_type="bart",
    title="BART",
    architectures={"BartForConditionalGeneration": Seq2Seq, "BartModel": Seq2Seq},
    defaults={
        "vocab_size": 50265,
        "max_position_embeddings": 1024,
        "d_model": 1024,
        "encoder_layers": 12,
        "encoder_attention_heads": 16,
        "encoder_ffn_dim": 4096,
        "decoder_layers": 12,
        "decoder_attention_heads": 16,
        "decoder_ffn_dim": 4096,
        "activation_function": "gelu",
        "tie_word_embeddings": True,
        "scale_embedding": False,
        "dropout": 0.1,
        "attention_dropout": 0.0,
        "init_std": 0.02,
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    },
    # Switches from when one class served BART, mBART, Marian and Pegasus.
    fixed={
        "normalize_before": False,
        "add_final_layer_norm": False,
        "normalize_embedding": True,
        "static_position_embeddings": False,
    },
    read=read,
    write=write,
    table=table,
    prefix="model.",
    shared="model.shared",
    unused=r"(en|de)coder\.version",
)
