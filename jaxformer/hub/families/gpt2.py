"""GPT-2: learned positions, pre-norm LayerNorm, and q, k and v in one matrix."""

from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.family import Family, Json, Link, Table, read_activation, write_activation
from jaxformer.models import LanguageModel


def read(settings: Json, stored: Container[str] | None) -> Json:
    return {
        "vocab_size": settings["vocab_size"],
        "max_len": settings["n_positions"],
        "width": settings["n_embd"],
        "layers": settings["n_layer"],
        "heads": settings["n_head"],
        "scale_attention": settings["scale_attn_weights"],
        "norm_eps": settings["layer_norm_epsilon"],
        "ffn": read_activation(settings, "activation_function"),
        "ffn_width": settings["n_inner"],
        "head_bias": False,
        "tie_embeddings": settings["tie_word_embeddings"],
        "dropout": settings["resid_pdrop"],
        "attention_dropout": settings["attn_pdrop"],
        "init_std": settings["initializer_range"],
    }


def write(config: ModelConfig) -> Json:
    return {
        "vocab_size": config.vocab_size,
        "n_positions": config.max_len,
        "n_embd": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "scale_attn_weights": config.scale_attention,
        "layer_norm_epsilon": config.norm_eps,
        "activation_function": write_activation(config),
        "n_inner": config.ffn_width,
        # A head's bias is folded into its kernel, which then differs from the token table.
        "tie_word_embeddings": config.tie_embeddings and not config.has_bias("head"),
        "resid_pdrop": config.dropout,
        "embd_pdrop": config.dropout,
        "attn_pdrop": config.attention_dropout,
        "initializer_range": config.init_std or 0.02,
    }


def table(config: ModelConfig) -> Table:
    def layer(name: str, part: int = 0, parts: int = 1) -> Link:
        return Link(f"transformer.h.{{}}.{name}", transposed=False, sizes=(1,) * parts, part=part)

    return {
        "embedding": "transformer.wte",
        "decoder/position": "transformer.wpe",
        "decoder/blocks/attention_norm": layer("ln_1"),
        "decoder/blocks/attention/query": layer("attn.c_attn", 0, 3),
        "decoder/blocks/attention/key": layer("attn.c_attn", 1, 3),
        "decoder/blocks/attention/value": layer("attn.c_attn", 2, 3),
        "decoder/blocks/attention/out": layer("attn.c_proj"),
        "decoder/blocks/ffn_norm": layer("ln_2"),
        "decoder/blocks/ffn/up": layer("mlp.c_fc"),
        "decoder/blocks/ffn/down": layer("mlp.c_proj"),
        "decoder/final_norm": "transformer.ln_f",
        "head": "lm_head",
    }


FAMILY = Family(
    model_type="gpt2",
    title="GPT-2",
    architectures={"GPT2LMHeadModel": LanguageModel, "GPT2Model": LanguageModel},
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "scale_attn_weights": True,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
        "resid_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "initializer_range": 0.02,
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    fixed={
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "is_causal": True,
    },
    read=read,
    write=write,
    table=table,
    prefix="transformer.",
    unused=r"h\.\d+\.attn\.(masked_)?bias",  # The causal mask, which old versions stored.
)
