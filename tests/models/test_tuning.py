"""Which weights train, and what an adapter computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxformer as jf
from jaxformer.config import load_config
from jaxformer.models import weight_specs
from jaxformer.models.tuning import Tuning, merge_adapters

SMALL = jf.ModelConfig(vocab_size=11, max_len=8, width=8, heads=2, layers=2)
MIXED = SMALL.replace(
    position="rope",
    tie_embeddings=True,
    layer_pattern=[{"attention": "latent", "moe.experts": 3}, {"attention": "gated_delta"}],
)
TOKENS = np.arange(12).reshape(2, 6) % 11


def tuning(model, *overrides, heads=()):
    return Tuning(load_config({}, overrides), weight_specs(model), heads)


def paths(tree):
    return set(flatten_dict(tree, sep="/"))


def test_patterns_name_whole_parts_of_a_path():
    model = jf.Seq2Seq(SMALL.replace(bias=False, layer_pattern=[{}, {"ffn_width": 4}]))
    frozen = paths(tuning(model, "train.freeze=[embedding,decoder/blocks/attention/q*]").frozen)
    assert frozen == {
        "embedding/table",
        "decoder/blocks/attention/query/kernel",
        "decoder/blocks_1/attention/query/kernel",
    }
    assert paths(tuning(model, "train.freeze=[*_norm]").frozen) == {
        path for path in paths(weight_specs(model)) if path.endswith("scale")
    }


def test_with_adapters_only_the_head_and_what_is_named_train_in_full():
    model = jf.Classifier(SMALL.replace(bias=False), 3)
    settings = ("lora.rank=2", "lora.targets=attention", "lora.also_train=final_norm")
    found = tuning(model, *settings, "train.freeze=[key,value,out]", heads=["head"])
    assert {p: s.shape for p, s in flatten_dict(found.trained, sep="/").items()} == {
        "head/kernel": (8, 3),
        "encoder/final_norm/scale": (8,),
        "encoder/blocks/attention/query/kernel_lora_a": (2, 8, 2),
        "encoder/blocks/attention/query/kernel_lora_b": (2, 2, 8),
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.freeze=embeding"], "Did you mean 'embedding'"),
        (["train.freeze=*"], "nothing would train"),
        (["lora.rank=2", "lora.targets=embedding"], "lora.targets has 'embedding'"),
        (["lora.rank=2", "train.freeze=blocks"], "no matrix to adapt"),
    ],
)
def test_settings_that_would_train_the_wrong_thing_are_refused(settings, message):
    with pytest.raises(jf.InputError, match=message):
        tuning(jf.LanguageModel(SMALL), *settings)


def test_adapters_compute_the_sum_of_the_weight_and_their_product(random_variables):
    model, rng = jf.LanguageModel(MIXED), np.random.default_rng(0)
    settings = ("lora.rank=2", "lora.alpha=3", "lora.targets=blocks", "train.frozen_dtype=bfloat16")
    found = tuning(model, *settings)
    trained, frozen = jax.jit(found.split)(random_variables(model)["params"], jax.random.key(0))
    assert frozen["embedding"]["table"].dtype == jnp.bfloat16
    assert frozen["decoder"]["blocks"]["ffn"]["router"]["kernel"].dtype == jnp.float32
    assert all(np.any(x) == p.endswith("a") for p, x in flatten_dict(trained, sep="/").items())

    trained = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype("f"), trained)
    factors = flatten_dict(trained, sep="/")
    assert "decoder/blocks/ffn/experts/up/kernel_lora_a" in factors

    def by_numpy(path, value):
        name = "/".join(part.key for part in path)
        a, b = (factors.get(f"{name}_lora_{side}") for side in "ab")
        return np.asarray(value, "f") + (0 if a is None else 1.5 * a @ b)

    summed, joined = jax.tree.map_with_path(by_numpy, frozen), found.join(trained, frozen)
    both = jax.jit(lambda *trees: [model.apply({"params": tree}, TOKENS) for tree in trees])
    np.testing.assert_allclose(*both(joined, summed), atol=1e-4)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6),
        jax.jit(merge_adapters)(joined),
        summed,
    )


def test_a_causal_classifier_reads_a_language_models_last_real_token(random_variables):
    config = SMALL.replace(layers=1)
    language = jf.LanguageModel(config)
    params = random_variables(language)["params"]
    classifier = jf.Classifier(config.replace(causal=True, pooling="last"), config.vocab_size)
    renamed = {"encoder" if name == "decoder" else name: tree for name, tree in params.items()}
    mask = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]], bool)
    expected = jax.jit(language.apply)({"params": params}, TOKENS, mask)
    found = jax.jit(classifier.apply)({"params": renamed}, TOKENS, mask)
    np.testing.assert_allclose(found, np.asarray(expected)[[0, 1], [3, 5]], atol=1e-5)
    with pytest.raises(jf.InputError, match="pooling=last"):
        config.replace(causal=True, pooling="first")
