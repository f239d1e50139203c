"""What the three families compute, however they are run."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.nn import Stack

CONFIG = jf.ModelConfig(vocab_size=8, max_len=6, width=8, layers=2, heads=2, ffn_width=8)
TOKENS = np.array([[1, 5, 2, 7, 3, 4], [6, 6, 0, 2, 1, 5]])


def assert_close(a, b, atol=1e-5):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=atol, rtol=1e-5), a, b)


@pytest.mark.parametrize("causal", [True, False])
def test_the_worked_mask_example(causal, random_variables):
    config = jf.ModelConfig(
        width=4, heads=2, ffn_width=8, ffn="relu", norm_placement="post", layers=1
    )
    params = random_variables(jf.LanguageModel(config))["params"]
    tokens = np.array([[2, 3, 4, 0], [5, 4, 0, 0]])
    real, x = tokens != 0, np.asarray(params["embedding"]["table"])[tokens]
    apply = jax.jit(
        lambda p: Stack(config, causal=causal).apply(p, x, real, mutable="intermediates")
    )
    hidden, seen = jax.device_get(apply({"params": params["decoder"]}))
    weights = seen["intermediates"]["blocks"]["attention"]["weights"][0]
    assert (hidden.shape, weights.shape) == ((2, 4, 4), (2, 2, 4, 4))
    allowed = real[:, None, None] & (np.tri(4, dtype=bool) | (not causal))
    np.testing.assert_array_equal(weights > 0, np.broadcast_to(allowed, weights.shape))
    np.testing.assert_array_equal(hidden.any(-1), real)


def test_scan_and_remat_change_no_value_gradient_or_dropout_mask(random_variables):
    config = CONFIG.replace(dropout=0.3, attention_dropout=0.3, bias=False, norm="rmsnorm")
    variables = random_variables(jf.LanguageModel(config))

    def run(**runtime):
        model = jf.LanguageModel(config, jf.RuntimeConfig(**runtime))

        def loss(variables):
            logits = model.apply(variables, TOKENS, train=True, rngs={"dropout": jax.random.key(1)})
            return jnp.square(logits).mean(), logits

        return jax.jit(jax.grad(loss, has_aux=True))(variables)

    expected = run(scan=False)
    for scan, remat in [(True, False), (True, True), (False, True)]:
        assert_close(run(scan=scan, remat=remat), expected)


@pytest.mark.parametrize(
    ("family", "position"),
    [(jf.LanguageModel, "learned"), (jf.LanguageModel, "rope"), (jf.Encoder, "relative")],
)
def test_packed_documents_equal_separate_ones(family, position, random_variables):
    model = family(CONFIG.replace(position=position, max_len=4))
    tokens = np.array([TOKENS[0], TOKENS[0], np.roll(TOKENS[0], -2)])
    mask = np.arange(6) < np.array([[6], [2], [4]])
    segments = np.array([[3, 3, 1, 1, 1, 1], [0] * 6, [0] * 6])
    apply = jax.jit(model.apply)
    packed, first, second = apply(random_variables(model), tokens, mask, segment_ids=segments)
    assert_close(packed, np.concatenate([first[:2], second[:4]]))


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_a_classifier_pools_only_real_tokens(pooling, random_variables):
    model = jf.Classifier(CONFIG.replace(pooling=pooling, layers=1), 3)
    variables, apply = random_variables(model), jax.jit(model.apply)
    mask = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [0] * 6], bool)
    logits = np.asarray(
        apply(variables, np.array([np.roll(TOKENS[0], n) for n in (0, 2, 0)]), mask)
    )
    assert_close(logits[:2], np.tile(apply(variables, TOKENS[:1, :4]), (2, 1)))
    assert np.isfinite(logits[2]).all()


def test_a_translator_reads_its_whole_source_and_only_the_target_so_far(random_variables):
    model = jf.Seq2Seq(CONFIG.replace(layers=1))
    source, target = np.tile(TOKENS[:1], (4, 1)), np.tile(TOKENS[1:, :4], (4, 1))
    source[1, 4], source[2, 5], target[3, 2] = 0, 0, 7
    mask = np.tile(np.arange(6) < 5, (4, 1))
    logits = np.asarray(jax.jit(model.apply)(random_variables(model), source, target, mask))
    moved = np.abs(logits - logits[0]).max(-1) > 1e-5
    np.testing.assert_array_equal(moved[1:], [[1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 1, 1]])


def test_bfloat16_gives_float32_logits_near_the_exact_ones(random_variables):
    variables = random_variables(jf.LanguageModel(CONFIG))
    exact, rounded = (
        jax.jit(jf.LanguageModel(CONFIG, jf.RuntimeConfig(precision=p)).apply)(variables, TOKENS)
        for p in ("float32", "bfloat16")
    )
    assert rounded.dtype == np.float32
    assert 1e-4 < np.abs(exact - rounded).max() < 0.2


def test_vmap_and_jvp_compose(random_variables):
    model = jf.LanguageModel(CONFIG.replace(layers=1))
    variables, direction = random_variables(model), random_variables(model, 1)

    def apply(variables):
        return model.apply(variables, TOKENS)

    steps = np.float32([-1e-3, 0, 1e-3])
    ensemble = jax.tree.map(lambda v, d: v + np.multiply.outer(steps, d), variables, direction)
    below, middle, above = np.asarray(jax.jit(jax.vmap(apply))(ensemble))
    value, slope = jax.jit(lambda v, d: jax.jvp(apply, (v,), (d,)))(variables, direction)
    assert_close(value, middle)
    assert_close(slope, (above - below) / 2e-3, atol=0.01)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (TOKENS[0], {}, r"pass tokens\[None\]"),
        (TOKENS.tolist(), {}, "not list"),
        (TOKENS[:, :0], {}, "at least one token"),
        (TOKENS / 2, {}, "must be integers"),
        (TOKENS + 1, {}, "The id 8 is outside"),
        (TOKENS - 1, {}, "The id -1 is outside"),
        (np.ones((2, 7), int), {}, "7 tokens, but the model learned only 6"),
        (TOKENS, {"mask": np.ones((2, 1, 6, 6), bool)}, r"\[batch, length\] = \(2, 6\)"),
        (TOKENS, {"mask": np.ones((2, 6))}, "booleans or integers"),
        (TOKENS, {"segment_ids": np.ones(6, int)}, "segment_ids has shape"),
        (TOKENS, {"positions": TOKENS}, "learned only 6"),
    ],
)
def test_bad_input(tokens, options, message, random_variables):
    model = jf.LanguageModel(CONFIG)
    with pytest.raises(jf.InputError, match=message):
        model.apply(random_variables(model), tokens, **options)


def test_max_len_limits_only_learned_positions():
    for changes in ({"max_len": 7}, {"position": "alibi"}):
        init = jf.LanguageModel(CONFIG.replace(**changes)).init_with_output
        assert jax.eval_shape(init, jax.random.key(0), np.ones((1, 7), int))[0].shape == (1, 7, 8)


def test_importing_changes_no_setting_and_starts_no_backend():
    script = """
import os, jax, flax.linen, chex
before = dict(jax.config.values), dict(os.environ)
import jaxformer, jaxformer.nn, jaxformer.models, jaxformer.analysis.checks
assert before == (dict(jax.config.values), dict(os.environ))
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
