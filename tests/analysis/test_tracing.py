"""`jaxformer.trace`: its names, its sums, and that it changes nothing."""

import functools
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.config.registry import load_plugin

CONFIG = jf.ModelConfig(vocab_size=11, max_len=8, width=8, layers=2, heads=2)
TOKENS = np.array([[2, 3, 4, 5, 6], [7, 8, 9, 0, 0]])
SOURCE = np.array([[1, 2, 3], [4, 5, 0]])
SCANNED = jf.RuntimeConfig(scan=True)
CASES = {
    "scanned": lambda: jf.LanguageModel(CONFIG, SCANNED),
    "unrolled remat": lambda: jf.LanguageModel(
        CONFIG.replace(kv_heads=1, position="rope"), jf.RuntimeConfig(scan=False, remat=True)
    ),
    "plugin": lambda: jf.LanguageModel(CONFIG.replace(attention="gated")),
    "classifier": lambda: jf.Classifier(CONFIG, 3, jf.RuntimeConfig(scan=True, remat=True)),
    "seq2seq": lambda: jf.Seq2Seq(CONFIG.replace(decoder_layers=3, decoder_heads=4), SCANNED),
}


def traced(model, variables, *inputs):
    return jax.device_get(jax.jit(functools.partial(jf.trace, model))(variables, *inputs))


@pytest.mark.parametrize("case", CASES)
def test_logits_are_unchanged_and_the_updates_sum_to_the_stream(case, random_variables):
    load_plugin(Path(__file__).parent.parent / "plugins" / "gated_attention.py")
    model = CASES[case]()
    variables = random_variables(model)
    inputs = (SOURCE, TOKENS, SOURCE > 0, TOKENS > 0) if case == "seq2seq" else (TOKENS, TOKENS > 0)
    logits, seen = traced(model, variables, *inputs)
    np.testing.assert_allclose(logits, jax.jit(model.apply)(variables, *inputs), atol=1e-5)

    stack = "encoder" if case == "classifier" else "decoder"
    last = 2 if case == "seq2seq" else 1
    updates = [v for k, v in seen.items() if k.startswith(stack) and k.endswith(".update")]
    total = seen[f"{stack}.embedding"] + sum(updates)
    np.testing.assert_allclose(total, seen[f"{stack}.{last}.output"], atol=1e-5)
    np.testing.assert_array_equal(seen[f"{stack}.0.output"], seen[f"{stack}.1.input"])
    np.testing.assert_allclose(seen[f"{stack}.1.attention.weights"].sum(-1), 1, atol=1e-5)


def test_the_names_and_shapes_are_pinned(random_variables):
    model = jf.Seq2Seq(CONFIG.replace(layers=1, decoder_heads=4))
    _, seen = jax.eval_shape(lambda v: jf.trace(model, v, SOURCE, TOKENS), random_variables(model))
    parts = ["embedding", "0.input", "0.attention.update", "0.ffn.update", "0.output", "output"]
    by_head = ["queries", "keys", "values", "heads"]
    assert {name: value.shape for name, value in seen.items()} == {
        **{f"encoder.{part}": (2, 3, 8) for part in parts},
        **{f"decoder.{part}": (2, 5, 8) for part in [*parts, "0.cross_attention.update"]},
        **{f"encoder.0.attention.{part}": (2, 2, 3, 4) for part in by_head},
        **{f"decoder.0.attention.{part}": (2, 4, 5, 2) for part in by_head},
        **{f"decoder.0.cross_attention.{part}": (2, 4, 5, 2) for part in ("queries", "heads")},
        **{f"decoder.0.cross_attention.{part}": (2, 4, 3, 2) for part in ("keys", "values")},
        "encoder.0.ffn.hidden": (2, 3, 32),
        "decoder.0.ffn.hidden": (2, 5, 32),
        "encoder.0.attention.weights": (2, 2, 3, 3),
        "decoder.0.attention.weights": (2, 4, 5, 5),
        "decoder.0.cross_attention.weights": (2, 4, 5, 3),
    }


def test_nothing_is_recorded_when_off(random_variables, monkeypatch):
    model = jf.LanguageModel(CONFIG, SCANNED)
    variables = random_variables(model)
    program = jax.make_jaxpr(lambda v: model.apply(v, TOKENS))(variables)
    (scan,) = [step for step in program.eqns if step.primitive.name == "scan"]
    assert [out.aval.shape for out in scan.outvars] == [(2, 5, 8)]
    monkeypatch.setattr(nn.Module, "put_variable", lambda *args, **kwargs: False)
    assert str(jax.make_jaxpr(lambda v: model.apply(v, TOKENS))(variables)) == str(program)


@pytest.mark.parametrize("causal", [True, False])
def test_future_and_padded_keys_weigh_exactly_nothing(causal, random_variables):
    config = jf.ModelConfig(
        vocab_size=6, width=4, layers=1, heads=2, ffn="relu", ffn_width=8, norm_placement="post"
    )
    model = jf.LanguageModel(config) if causal else jf.Encoder(config)
    stack = "decoder" if causal else "encoder"
    tokens = np.array([[2, 3, 4, 0], [5, 4, 0, 0]])
    _, seen = traced(model, random_variables(model), tokens, tokens != 0)
    hidden, weights = seen[f"{stack}.output"], seen[f"{stack}.0.attention.weights"]
    assert (hidden.shape, weights.shape) == ((2, 4, 4), (2, 2, 4, 4))
    np.testing.assert_array_equal((hidden != 0).any(-1), tokens != 0)
    allowed = (tokens != 0)[:, None, None, :] & (np.tri(4, dtype=bool) if causal else True)
    np.testing.assert_array_equal(weights != 0, np.broadcast_to(allowed, weights.shape))


def test_what_a_variant_sows_appears_under_its_name(random_variables):
    class Doubling(nn.Module):
        config: jf.ModelConfig

        def __call__(self, x, train=False):
            self.sow("intermediates", "half", x)
            return 2 * x

    jf.register("ffn", "traced_doubling", Doubling)
    model = jf.LanguageModel(CONFIG.replace(ffn="traced_doubling"))
    _, seen = traced(model, random_variables(model), TOKENS)
    np.testing.assert_array_equal(2 * seen["decoder.1.ffn.half"], seen["decoder.1.ffn.update"])


def test_mistakes_are_named():
    with pytest.raises(jf.InputError, match="whole sequence"):
        jf.trace(jf.LanguageModel(CONFIG), {}, TOKENS, cache=object())
    with pytest.raises(jf.InputError, match=r"loaded\.model"):
        jf.trace("gpt2", {}, TOKENS)
