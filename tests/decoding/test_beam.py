import itertools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxformer as jf

STOP = 2


class RunningMean(nn.Module):
    """An attention whose cache is not keys and values."""

    config: jf.ModelConfig
    runtime: jf.RuntimeConfig

    @nn.compact
    def __call__(self, x, mask, *, positions, cache=None, train=False):
        total = jnp.cumsum(nn.Dense(x.shape[-1])(x), axis=1)
        total += 0 if cache is None else cache["sum"][:, None]
        y = total / (positions.index[..., None] + 1)
        return y if cache is None else (y, {"sum": total[:, -1]})

    @staticmethod
    def empty_cache(config, batch, capacity, dtype):
        return {"sum": jnp.zeros((batch, config.width), dtype)}


@pytest.mark.parametrize(
    ("family", "attention", "penalty"),
    [(jf.LanguageModel, "standard", 1.0), (jf.Seq2Seq, "standard", 0.6), (jf.Seq2Seq, "mean", 0.0)],
)
def test_a_wide_beam_is_exhaustive(family, attention, penalty, random_variables, next_logits):
    jf.register("attention", "mean", RunningMean)
    config = jf.ModelConfig(vocab_size=3, width=8, heads=2, layers=1, attention=attention)
    model = family(config)
    variables = random_variables(model)
    tokens = np.array([[1, 0, 1], [0, 1, 0]])
    mask = np.array([[1, 1, 1], [1, 1, 0]], bool) | (attention == "mean")
    start = [1] if family is jf.Seq2Seq else []
    everything = [(*ids, STOP) for n in range(4) for ids in itertools.product((0, 1), repeat=n)]
    everything += itertools.product((0, 1), repeat=4)

    def score(given, ids):
        before, source = (start, given) if start else (given, None)
        steps = (next_logits(model, variables, [*before, *ids[:i]], source) for i in range(4))
        total = sum(log_softmax(logits)[i] for i, logits in zip(ids, steps, strict=False))
        return total / len(ids) ** penalty

    found = jf.beam_search(
        *(model, variables, tokens, mask),
        max_new_tokens=4,
        beam_size=32,
        n_best=32,
        length_penalty=penalty,
        start_ids=start,
        stop_ids=STOP,
    )
    for given, real, ids, lengths, finished, scores in zip(
        tokens, mask, *jax.device_get(found), strict=True
    ):
        expected = {h: score(given[real].tolist(), h) for h in everything}
        listed = [tuple(row[:n]) for row, n in zip(ids, lengths, strict=True)]
        assert listed == [*sorted(expected, key=expected.get, reverse=True), ()]
        np.testing.assert_allclose(scores, [*map(expected.get, listed[:-1]), -np.inf], atol=1e-5)
        assert finished.tolist() == [STOP in h for h in listed]


@pytest.mark.parametrize(("penalty", "order"), [(1.0, [0, 1]), (0.0, [1, 0])])
@pytest.mark.parametrize("prompt", [[0], [0] * 9])
def test_the_length_penalty_counts_new_tokens_only(bigram, penalty, order, prompt):
    table = np.zeros((7, 7))
    table[0, [1, 4, 6]] = np.exp(-1.6), np.exp(-1.0), 1 - np.exp(-1.6) - np.exp(-1.0)
    table[[1, 2, 3, 4, 5, 6], [2, 3, 5, 5, 5, 6]] = 1
    found = jf.beam_search(
        *bigram(table),
        np.array([prompt]),
        max_new_tokens=6,
        beam_size=2,
        n_best=2,
        length_penalty=penalty,
        stop_ids=5,
        banned_ids=6,
    )
    hypotheses = np.array([[1, 2, 3, 5, 0, 0], [4, 5, 0, 0, 0, 0]])
    scores = np.array([-1.6 / 4**penalty, -1.0 / 2**penalty])
    np.testing.assert_array_equal(found.tokens[0], hypotheses[order])
    np.testing.assert_allclose(found.scores[0], scores[order], rtol=1e-5)


def test_one_beam_is_greedy_and_works_under_jit(bigram):
    model, variables = bigram(np.random.default_rng(3).dirichlet(np.ones(12), 12))
    tokens, options = np.arange(12)[:, None], {"max_new_tokens": 8, "stop_ids": [2, 3]}
    greedy = jf.generate(model, variables, tokens, **options)
    found = jax.jit(
        lambda v, t, p: jf.beam_search(model, v, t, beam_size=1, length_penalty=p, **options)
    )(variables, tokens, 2.0)
    assert len(set(greedy.lengths.tolist())) > 2
    np.testing.assert_array_equal(found.tokens[:, 0], greedy.tokens)


def test_no_step_sorts_the_vocabulary(bigram):
    model, variables = bigram(np.ones((500, 500)))
    run = jax.jit(lambda v, t: jf.beam_search(model, v, t, max_new_tokens=3, stop_ids=2))
    program = run.lower(variables, np.ones((3, 1), int)).compile().as_text()
    assert "f32[3,2000]" in program and not re.search(r"\[3,2000\].* sort\(", program)


def test_n_best_cannot_exceed_the_beam(lm):
    with pytest.raises(jf.InputError, match="Raise beam_size"):
        jf.beam_search(*lm, np.ones((1, 1), int), max_new_tokens=2, beam_size=2, n_best=3)
