"""The switches of recent model families, against their formulas and against transformers."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer import nn
from jaxformer.config import RunConfig
from jaxformer.config.registry import load_plugin
from jaxformer.models import init_params, param_shapes
from jaxformer.runs.folder import identity

SIZES = {"vocab_size": 11, "width": 16, "heads": 2, "layers": 1, "ffn_width": 8}
BASE = jf.ModelConfig(**SIZES, position="none", norm="rmsnorm", ffn="relu", bias=False)
TOKENS = np.array([[1, 5, 2, 9, 3]])


def by_hand(config, params):
    """The logits of a one-layer language model on TOKENS."""
    params = jax.tree.map(np.float64, params)
    block = jax.tree.map(lambda x: x[0], params["decoder"]["blocks"])

    def norm(x, weights):
        gain = weights["scale"] + config.centered_gains
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * gain

    def cap(x, limit):
        return limit * np.tanh(x / limit) if limit else x

    def attention(x):
        own = block["attention"]
        q, k, v = (x @ own[name]["kernel"] for name in ("query", "key", "value"))
        if config.qk_norm:
            assert own["query_norm"]["scale"].shape == (16,)
            q, k = norm(q, own["query_norm"]), norm(k, own["key_norm"])
        heads = []
        for head in (slice(0, 8), slice(8, 16)):
            scores = q[:, head] @ k[:, head].T * (config.attention_scale or 8**-0.5)
            weights = np.tril(np.exp(cap(scores, config.attention_softcap)))
            heads.append(weights / weights.sum(-1, keepdims=True) @ v[:, head])
        mixed = np.concatenate(heads, -1)
        if config.attention_gate:
            mixed /= 1 + np.exp(-x @ own["gate"]["kernel"])
        return mixed @ own["out"]["kernel"]

    def ffn(x):
        return np.maximum(x @ block["ffn"]["up"]["kernel"], 0) @ block["ffn"]["down"]["kernel"]

    def update(layer, x):
        name = layer.__name__
        y = layer(x if config.norm_placement == "output" else norm(x, block[f"{name}_norm"]))
        return y if config.norm_placement == "pre" else norm(y, block[f"{name}_output_norm"])

    x = params["embedding"]["table"][TOKENS[0]]
    y = x + update(attention, x)
    y += update(ffn, x if config.parallel else y)
    logits = norm(y, params["decoder"]["final_norm"]) @ params["head"]["kernel"]
    return cap(logits, config.logit_softcap)


GEMMA = {"norm_placement": "sandwich", "centered_gains": True, "attention_scale": 0.2}
GEMMA |= {"attention_softcap": 1.5, "logit_softcap": 2}
OLMO = {"norm_placement": "output", "qk_norm": True, "qk_norm_span": "all"}


@pytest.mark.parametrize("changes", [GEMMA, OLMO, {"parallel": True, "attention_gate": True}])
def test_the_logits_follow_the_formulas(changes, random_variables):
    model = jf.LanguageModel(BASE.replace(**changes))
    variables = random_variables(model)
    logits, seen = jax.jit(jf.trace, static_argnums=0)(model, variables, TOKENS)
    np.testing.assert_allclose(logits[0], by_hand(model.config, variables["params"]), atol=2e-5)
    # What `inspect` shows as an update is what reaches the stream, after its norm.
    parts = [seen[f"decoder.0.{name}"] for name in ("input", "attention.update", "ffn.update")]
    np.testing.assert_allclose(sum(map(np.asarray, parts)), seen["decoder.0.output"], atol=1e-5)


def test_centered_gains_start_at_zero_and_give_the_same_model():
    def start(centered):
        model = jf.LanguageModel(jf.ModelConfig(**SIZES, centered_gains=centered, qk_norm=True))
        params = init_params(model, jax.random.key(0))
        return params["decoder"]["final_norm"]["scale"], model.apply({"params": params}, TOKENS)

    (ones, plain), (zeros, centered) = jax.jit(lambda: (start(False), start(True)))()
    assert set(ones.tolist()) == {1} and set(zeros.tolist()) == {0}
    np.testing.assert_allclose(plain, centered, atol=1e-6)


def test_a_relu_pooler(random_variables):
    model = jf.Encoder(BASE.replace(pooler=True, pooling="first", pooler_activation="relu"))
    variables = random_variables(model)
    hidden = np.random.default_rng(0).standard_normal((1, 3, 16), np.float32)
    dense = jax.device_get(variables["params"]["pooler"])
    expected = np.maximum(hidden[:, 0] @ dense["kernel"] + dense["bias"], 0)
    np.testing.assert_allclose(model.apply(variables, hidden, method="pool"), expected, atol=1e-5)


def rope(position, **settings):
    config = jf.ModelConfig(heads=1, position="rope", **settings)
    index = np.array([[position]])
    return nn.RotaryPosition(config).apply({}, index, index, method="signal")


@pytest.mark.parametrize(
    ("layout", "order"), [("interleaved", [0, 1, 2, 3]), ("halves", [0, 2, 1, 3])]
)
def test_partial_rope_turns_the_first_features_in_the_pairs_of_its_layout(layout, order):
    signal = rope(2, width=7, rope_fraction=0.6, rope_base=100, rope_layout=layout)
    pairs = np.array([1 + 2j, 3 + 4j])
    before, after = (x.view(float)[order] for x in (pairs, pairs * np.exp([2j, 0.2j])))
    turned = signal.rotate(np.float32([[[[*before, 5, 6, 7]]]]))
    np.testing.assert_allclose(turned[0, 0, 0], [*after, 5, 6, 7], atol=1e-6)


def test_yarn_by_hand():
    # In 1,000 positions the waves turn 159, 16, 1.6 and 0.16 times. The limits of 32 and 1 turns
    # are rounded outwards to the first and the last, and the ramp between them has thirds.
    scaling = {"kind": "yarn", "factor": 4, "original_max_len": 1000}
    cos, sin = map(np.ravel, rope(1, width=8, rope_scaling=scaling).rotation)
    expected = np.array([1, 0.1 * 0.75, 0.01 * 0.5, 0.001 * 0.25])
    np.testing.assert_allclose(np.arctan2(sin, cos), expected, rtol=1e-5)
    np.testing.assert_allclose(np.hypot(sin, cos), 1 + 0.1 * np.log(4), rtol=1e-6)


@pytest.mark.parity
@pytest.mark.parametrize("length", [4, 64, 4096, 10**7])
@pytest.mark.parametrize(
    "settings",
    [
        {"factor": 40.0},
        {"factor": 0.5, "truncate": False},
        {"factor": 3.0, "beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
        {"factor": 8.0, "beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 0.9},
    ],
)
def test_yarn_matches_transformers(settings, length):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    theirs = {"rope_type": "yarn", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    theirs |= settings | {"original_max_position_embeddings": length}
    config = LlamaConfig(hidden_size=48, num_attention_heads=1, rope_parameters=theirs)
    rates, factor = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
    scaling = settings | {"kind": "yarn", "original_max_len": length}
    signal = rope(1, width=48, rope_fraction=0.5, rope_base=500, rope_scaling=scaling)
    cos, sin = map(np.ravel, signal.rotation)
    np.testing.assert_allclose(cos + 1j * sin, factor * np.exp(1j * rates.numpy()), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parallel": True, "norm_placement": "post"}, "parallel .* model.norm_placement=post"),
        ({"parallel": True, "residual": False}, "parallel .* model.residual=false"),
        ({"attention_scale": 1, "scale_attention": False}, "attention_scale .*scale_attention"),
        ({"position": "rope", "rope_fraction": 0.4}, "rope_fraction .* 3 of each head's 8"),
        ({"position": "rope", "rope_fraction": 0.1}, "rope_fraction .* 0 of each head's 8"),
        ({"rope_scaling": {"kind": "yarn", "factor": 2, "beta_slow": 33}}, "below beta_slow"),
        ({"rope_scaling": {"kind": "yarn", "factor": 2}, "rope_base": 1}, "rope_base above 1"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(changes, message):
    with pytest.raises(jf.InputError, match=message):
        BASE.replace(**changes)


def test_a_variant_with_a_gate_of_its_own_refuses_a_second():
    load_plugin(Path(__file__).parents[1] / "plugins" / "gated_attention.py")
    with pytest.raises(jf.InputError, match=r"'gated' has a weight called gate.*attention_gate"):
        param_shapes(jf.LanguageModel(BASE.replace(attention="gated", attention_gate=True)))


def test_yarns_settings_do_not_change_the_identity_of_a_run_without_it():
    config = RunConfig(model=jf.ModelConfig(rope_scaling={"kind": "linear", "factor": 2}))
    released = {"kind", "factor", "original_max_len"}
    released |= {"low_frequency_factor", "high_frequency_factor"}
    assert set(identity(config, {})) == {f"model.rope_scaling.{key}" for key in released}


@pytest.mark.slow
@pytest.mark.parametrize("changes", [GEMMA | {"qk_norm": True, "attention_scale": None}, OLMO])
def test_check_passes_them(changes):
    config = jf.ModelConfig.modern(**SIZES | {"width": 32}, max_len=8, **changes)
    report = jf.check(jf.LanguageModel(config))
    assert not report.failed and "scale" in report.passed, report
