"""Costs, against hand arithmetic, published counts and XLA's own analysis."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxformer as jf
from jaxformer.analysis import costs
from jaxformer.config.registry import load_plugin
from jaxformer.models import param_shapes

PLAIN = jf.RuntimeConfig(scan=False, kernel="reference", precision="float32")
HALF = jf.RuntimeConfig(precision="bfloat16")
LLAMA_70B = jf.ModelConfig.modern(
    vocab_size=32_000, max_len=4096, width=8192, layers=80, heads=64, kv_heads=8, ffn_width=28_672
)


def test_the_classic_model_by_component():
    found = costs.describe(jf.LanguageModel(jf.ModelConfig(), PLAIN))
    assert found["parameters"] == 1_924_536
    assert found["parameters_by_component"] == {
        "embedding": 312 * 192,
        "position": 128 * 192,
        "attention": 4 * 4 * (192 * 192 + 192),
        "cross_attention": 0,
        "ffn": 4 * (2 * 192 * 768 + 768 + 192),
        "norm": 9 * 2 * 192,
        "head": 192 * 312 + 312,
    }
    matrices = 4 * 12 * 192 * 192 + 192 * 312
    assert found["flops_per_token"] == 6 * matrices + 12 * 4 * 192 * 128
    assert found["kv_cache_bytes"] == 2 * 4 * 192 * 4
    assert found["attention_bytes"] == 4 * 6 * 128 * 128 * 4


def test_llama_2_70b_needs_no_weights():
    found = costs.describe(jf.LanguageModel(LLAMA_70B, HALF), 8192)
    assert found["parameters"] == 68_976_648_192
    assert type(found["parameters"]) is int
    assert found["kv_cache_bytes"] == 320 * 1024
    assert found["attention_bytes_per_layer"] == 16 * 2**30


@pytest.mark.parametrize("family", ["lm", "classifier", "seq2seq"])
def test_flops_agree_with_the_compiler(family):
    config = jf.ModelConfig.modern(
        vocab_size=2000, width=512, layers=1, heads=4, decoder_layers=2, pooler=True
    )
    model = {
        "lm": jf.LanguageModel(config, PLAIN),
        "classifier": jf.Classifier(config, 7, PLAIN),
        "seq2seq": jf.Seq2Seq(config, PLAIN),
    }[family]
    tokens = jnp.zeros((1, 512), jnp.int32)
    inputs = [tokens] * (2 if family == "seq2seq" else 1)
    step = jax.value_and_grad(lambda params: model.apply({"params": params}, *inputs).sum())
    counted = jax.jit(step).lower(param_shapes(model)).cost_analysis()["flops"]
    # The compiler also counts norms, softmax and activations.
    assert 1 <= counted / (512 * costs.flops_per_token(model, 512)) < 1.02


def test_a_window_bounds_the_attention_flops():
    config = jf.ModelConfig(layers=1, window=16, position="rope")
    model = jf.LanguageModel(config)
    assert costs.flops_per_token(model, 64) - costs.flops_per_token(model, 8) == 12 * 192 * 8


def test_a_registered_variant_is_counted():
    load_plugin(Path(__file__).parent.parent / "plugins" / "gated_attention.py")
    plain, gated = (
        costs.describe(jf.LanguageModel(jf.ModelConfig(attention=name, bias=False)))
        for name in ("standard", "gated")
    )
    extra = gated["parameters"] - plain["parameters"]
    by_part = [found["parameters_by_component"]["attention"] for found in (plain, gated)]
    assert by_part[1] - by_part[0] == extra > 0
    assert gated["flops_per_token"] - plain["flops_per_token"] == pytest.approx(6 * extra, rel=0.01)


def test_only_decoders_have_a_cache():
    config = jf.ModelConfig(layers=3, decoder_layers=2, kv_heads=1)
    assert costs.kv_cache_bytes(jf.Classifier(config, 2)) is None
    assert costs.kv_cache_bytes(jf.Seq2Seq(config, HALF)) == 2 * 2 * 32 * 2


@pytest.mark.parametrize("remat", [False, True])
def test_activation_bytes_is_a_low_estimate_of_the_compilers(remat):
    runtime = jf.RuntimeConfig(kernel="reference", precision="float32", scan=True, remat=remat)
    model = jf.LanguageModel(jf.ModelConfig.modern(layers=8, max_len=256), runtime)

    def loss(params, tokens):
        return jax.nn.logsumexp(model.apply({"params": params}, tokens), -1).sum()

    tokens = jax.ShapeDtypeStruct((32, 256), jnp.int32)
    compiled = jax.jit(jax.grad(loss)).lower(param_shapes(model), tokens).compile()
    estimate = costs.activation_bytes(model, 32, 256, dense_attention=True)
    assert 0.25 < estimate / compiled.memory_analysis().temp_size_in_bytes <= 1
    scores = (1 if remat else 8) * 32 * 6 * 256 * 256 * 4
    assert estimate - costs.activation_bytes(model, 32, 256, dense_attention=False) == scores
