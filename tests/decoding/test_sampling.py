import re

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.decoding.logits_processors import EMPTY, make_processors
from jaxformer.decoding.sampler import truncate

TOKENS = np.array([[3, 4, 5, 6], [7, 8, 0, 0], [0, 9, 10, 11]])
MASK = TOKENS != 0


def test_greedy_rows_match_each_prompt_alone_without_a_cache(lm, next_logits):
    found = jf.generate(*lm, TOKENS, MASK, max_new_tokens=6)
    for row, real, new in zip(TOKENS, MASK, found.tokens.tolist(), strict=True):
        ids = row[real].tolist()
        for _ in range(6):
            ids.append(next_logits(*lm, ids).argmax())
        assert new == ids[-6:]
    assert found.lengths.tolist() == [6] * 3 and not found.finished.any()


def test_a_seq2seq_decodes_after_its_forced_prefix(seq2seq, next_logits):
    found = jf.generate(*seq2seq, TOKENS, MASK, max_new_tokens=4, start_ids=[1, 5])
    for row, real, new in zip(TOKENS, MASK, found.tokens.tolist(), strict=True):
        ids = [1, 5]
        for _ in range(4):
            ids.append(next_logits(*seq2seq, ids, row[real]).argmax())
        assert new == ids[2:]


def test_every_setting_may_be_traced_in_a_users_jit(lm):
    settings = {
        "temperature": 1.3,
        "top_k": 9,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "no_repeat_ngram": 2,
        "min_new_tokens": 2,
        "stop_ids": [2],
        "banned_ids": [0, 1],
        "key": jax.random.key(1),
    }

    def run(variables, tokens, mask, settings):
        return jf.generate(lm[0], variables, tokens, mask, max_new_tokens=6, **settings)

    inputs = lm[1], TOKENS, MASK, settings
    np.testing.assert_array_equal(jax.jit(run)(*inputs).tokens, run(*inputs).tokens)


def test_rows_end_at_one_stop_id_and_are_padded(bigram):
    chain = bigram(np.eye(5)[[1, 2, 3, 4, 0]] + 0.01)
    found = jf.generate(*chain, np.array([[0], [2], [3]]), max_new_tokens=4, stop_ids=3, pad_id=9)
    assert found.tokens.tolist() == [[1, 2, 3, 9], [3, 9, 9, 9], [4, 0, 1, 2]]
    assert found.lengths.tolist() == [3, 1, 4]
    assert found.finished.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
        ({"top_k": 2}, [5, 3, 0, 0]),
        ({"top_k": 99}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_p": 0.81}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 1e-6}, [1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.81}, [5, 3, 0, 0]),
        ({"banned_ids": [1]}, [0.5, 0, 0.15, 0.05]),
    ],
)
def test_draws_follow_the_distribution(bigram, settings, weights):
    model = bigram([[0.5, 0.3, 0.15, 0.05]] * 4)
    prompts = np.zeros((1000, 1), int)
    drawn = jf.generate(*model, prompts, max_new_tokens=4, key=jax.random.key(0), **settings).tokens
    shares = np.bincount(np.ravel(drawn), minlength=4) / drawn.size
    expected = np.array(weights) / sum(weights)
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[expected == 0].any()
    # Steps are independent of each other too.
    same = np.mean(np.equal(*np.asarray(drawn).T[:2]))
    assert same == pytest.approx(np.square(expected).sum(), abs=0.05)


def test_truncation_matches_sorting():
    rng = np.random.default_rng(0)
    for _ in range(20):
        logits = (rng.standard_normal(200) * 3).astype(np.float32)
        logits[rng.integers(200, size=5)] = -np.inf
        top_k, top_p = rng.integers(1, 190), rng.uniform(0.05, 0.99)
        best = np.argsort(-logits)[:top_k]
        mass = np.exp(logits[best].astype(float)).cumsum()
        kept = best[: np.searchsorted(mass / mass[-1], top_p) + 1]
        found = jax.jit(truncate)(logits[None], top_k, top_p)[0]
        assert set(np.flatnonzero(np.isfinite(found))) == set(kept)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"repetition_penalty": 2}, [4, 2, -8, 2, 4]),
        ({"no_repeat_ngram": 1}, [4, -np.inf, -np.inf, -np.inf, 4]),
        ({"no_repeat_ngram": 2}, [4, 4, -np.inf, -np.inf, 4]),
        ({"no_repeat_ngram": 3}, [4, 4, -4, -np.inf, 4]),
        ({"no_repeat_ngram": 99}, [4, 4, -4, 4, 4]),
        ({"min_new_tokens": 3}, [4, 4, -4, 4, -np.inf]),
        ({"min_new_tokens": 2}, [4, 4, -4, 4, 4]),
    ],
)
def test_rules_by_hand(settings, expected):
    history = np.array([[EMPTY, 1, 2, 1, 3, 2, 1, EMPTY]])
    rules = make_processors(5, stop_ids=[4], **settings)
    logits = np.array([[4, 4, -4, 4, 4]], np.float32)
    assert jax.jit(type(rules).apply)(rules, logits, history, 7, 2).tolist() == [expected]


def test_the_loop_copies_no_weights_and_no_cache(lm):
    def run(variables, tokens):
        return jf.generate(lm[0], variables, tokens, max_new_tokens=7)

    program = jax.jit(run).lower(lm[1], TOKENS[:1]).compile().as_text()
    parts = [part for part in program.split("\n\n") if "while/body" in part]
    inside = "\n".join(p for p in parts if not re.match(r"ENTRY|%(fused|wrapped)", p.strip()))
    results = re.findall(r"= f32\[([\d,]+)\]\S* (?:copy|transpose)\(", inside)
    results += re.findall(r"%(?:\w+_)?slice\S* = f32\[([\d,]+)\]", inside)
    assert "f32[1,2,11,8]" in inside and "f32[16,64]" in inside.replace("1,16,64", "16,64")
    assert not {"1,2,11,8", "2,11,8", "16,64", "1,16,64"} & set(results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_new_tokens": 14}, "at most 13"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"tokens": TOKENS + 20}, "the id 24"),
        ({"tokens": -TOKENS}, "the id -3"),
        ({"tokens": TOKENS[0]}, r"tokens\[None\]"),
        ({"mask": MASK[:, :2]}, "The mask has shape"),
        ({"mask": TOKENS > 6}, "Row 0 is all padding"),
        ({"temperature": 0.7}, "needs a key"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_k": 1.5}, "top_k is 1.5"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"stop_ids": [24]}, "stop_ids holds the id 24"),
        ({"start_ids": [1]}, "for a Seq2Seq"),
        ({"variables": {}}, "params"),
    ],
)
def test_bad_input(lm, change, message):
    arguments = {"variables": lm[1], "tokens": TOKENS, "mask": MASK, "max_new_tokens": 2}
    with pytest.raises(jf.InputError, match=message):
        jf.generate(lm[0], **arguments | change)


def test_wrong_family_or_no_start(lm, seq2seq):
    with pytest.raises(jf.InputError, match="not Classifier"):
        jf.generate(jf.Classifier(lm[0].config, 2), lm[1], TOKENS, max_new_tokens=2)
    with pytest.raises(jf.InputError, match="needs start_ids"):
        jf.generate(*seq2seq, TOKENS, max_new_tokens=2)
