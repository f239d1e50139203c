"""Parameter counts and paths. Checkpoints and users' code depend on both."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxformer as jf
from jaxformer.models import count_params, init_params, param_axes, param_shapes


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 1_924_536),
        ({"heads": 1}, 1_924_536),
        ({"position": "none"}, 1_899_960),
        ({"layers": 2}, 1_034_808),
        ({"ffn": "none"}, 739_512),
        ({"residual": False}, 1_924_536),
    ],
)
def test_counts_of_the_classic_model_and_its_ablations(changes, count):
    assert count_params(param_shapes(jf.LanguageModel(jf.ModelConfig(**changes)))) == count


SIZES = {"vocab_size": 11, "max_len": 7, "width": 8, "layers": 3, "heads": 4, "ffn_width": 5}


def shapes(model):
    return {path: leaf.shape for path, leaf in flatten_dict(param_shapes(model), sep="/").items()}


def classic_stack(name, layers=3, attentions=("attention",)):
    linear = {f"{a}/{p}": (8, 8) for a in attentions for p in ("query", "key", "value", "out")}
    paths = {"position/table": (7, 8), "final_norm/scale": (8,), "final_norm/bias": (8,)}
    for path, shape in (linear | {"ffn/up": (8, 5), "ffn/down": (5, 8)}).items():
        paths[f"blocks/{path}/kernel"] = (layers, *shape)
        paths[f"blocks/{path}/bias"] = (layers, shape[1])
    for part in (*attentions, "ffn"):
        paths |= {f"blocks/{part}_norm/{leaf}": (layers, 8) for leaf in ("scale", "bias")}
    return {f"{name}/{path}": shape for path, shape in paths.items()}


def test_paths_of_a_language_model():
    ends = {"embedding/table": (11, 8), "head/kernel": (8, 11), "head/bias": (11,)}
    assert shapes(jf.LanguageModel(jf.ModelConfig(**SIZES))) == classic_stack("decoder") | ends


def test_paths_of_a_modern_language_model():
    config = jf.ModelConfig.modern(**SIZES, qk_norm=True, tie_embeddings=True)
    assert shapes(jf.LanguageModel(config)) == {
        "embedding/table": (11, 8),
        "decoder/blocks/attention_norm/scale": (3, 8),
        "decoder/blocks/attention/query/kernel": (3, 8, 8),
        "decoder/blocks/attention/query_norm/scale": (3, 2),
        "decoder/blocks/attention/key/kernel": (3, 8, 4),
        "decoder/blocks/attention/key_norm/scale": (3, 2),
        "decoder/blocks/attention/value/kernel": (3, 8, 4),
        "decoder/blocks/attention/out/kernel": (3, 8, 8),
        "decoder/blocks/ffn_norm/scale": (3, 8),
        "decoder/blocks/ffn/gate/kernel": (3, 8, 5),
        "decoder/blocks/ffn/up/kernel": (3, 8, 5),
        "decoder/blocks/ffn/down/kernel": (3, 5, 8),
        "decoder/final_norm/scale": (8,),
    }


def test_paths_of_an_encoder_and_a_classifier():
    config = jf.ModelConfig(**SIZES, pooler=True, token_types=2, embedding_norm=True)
    encoder = classic_stack("encoder") | {
        "embedding/table": (11, 8),
        "type_embedding/table": (2, 8),
        "encoder/embedding_norm/scale": (8,),
        "encoder/embedding_norm/bias": (8,),
        "pooler/kernel": (8, 8),
        "pooler/bias": (8,),
    }
    assert shapes(jf.Encoder(config)) == encoder
    assert shapes(jf.Classifier(config, 6)) == encoder | {"head/kernel": (8, 6), "head/bias": (6,)}


def test_paths_of_a_translator():
    model = jf.Seq2Seq(jf.ModelConfig(**SIZES, decoder_layers=2, decoder_vocab_size=13))
    assert shapes(model) == {
        "embedding/table": (11, 8),
        "target_embedding/table": (13, 8),
        **classic_stack("encoder"),
        **classic_stack("decoder", 2, ("attention", "cross_attention")),
        "head/kernel": (8, 13),
        "head/bias": (13,),
    }


def test_the_runtime_leaves_the_layout_alone():
    config = jf.ModelConfig(**SIZES)
    runtime = jf.RuntimeConfig(precision="bfloat16", kernel="blockwise", scan=True, remat=True)
    tokens = np.zeros((2, 4), int)
    variables = jax.eval_shape(jf.LanguageModel(config, runtime).init, jax.random.key(0), tokens)
    assert variables == {"params": param_shapes(jf.LanguageModel(config))}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}


def test_every_dimension_has_a_logical_axis():
    model = jf.Seq2Seq(jf.ModelConfig(**SIZES, position="relative"))
    axes = {path: tuple(spec) for path, spec in flatten_dict(param_axes(model), sep="/").items()}
    assert {p: len(a) for p, a in axes.items()} == {p: len(s) for p, s in shapes(model).items()}
    assert axes["decoder/blocks/cross_attention/out/kernel"] == ("layers", "heads", "embed")
    assert axes["embedding/table"] == ("vocab", "embed")


def test_initial_weights():
    config = jf.ModelConfig(width=48, layers=2, init_std=0.1, bias=False, position="none")

    def spreads(config):
        params = jax.jit(init_params, static_argnums=0)(jf.LanguageModel(config), jax.random.key(0))
        leaves = flatten_dict(jax.device_get(params), sep="/")
        assert not np.allclose(*leaves["decoder/blocks/attention/query/kernel"])
        return {p.split("/")[-2]: leaf.std() for p, leaf in leaves.items() if "norm" not in p}

    reading = dict.fromkeys(["embedding", "query", "key", "value", "up"], 0.1)
    # What writes to the stream is smaller by the square root of the number of sub-layers.
    expected = reading | {"out": 0.05, "down": 0.05, "head": 0.1}
    assert spreads(config) == pytest.approx(expected, rel=0.05)
    expected = reading | {"out": 0, "down": 0, "head": 0}
    assert spreads(config.replace(zero_init=True)) == pytest.approx(expected, rel=0.05)
