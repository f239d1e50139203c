"""`jf.check` on functions that someone else wrote, each with one planted fault or none."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf

VOCAB, LENGTH, WIDTH = 50, 12, 16
_rng = np.random.default_rng(0)
TABLE, PLACES = (_rng.standard_normal((n, WIDTH), np.float32) for n in (VOCAB, 64))
WEIGHTS = _rng.standard_normal((2, 3, WIDTH, WIDTH), np.float32) / 4
FROM_OUTPUTS = {"causality", "padding", "batch", "order", "finite", "determinism"}


def transformer(
    causal=True, places=True, padding=True, hidden=-1e9, top=-1, dtype="float32", scan=False, xp=jnp
):
    """Two layers of one-head attention with absolute positions, in JAX or in NumPy."""

    def fn(tokens, mask):
        length = tokens.shape[1]
        allowed = np.tri(length, dtype=bool) if causal else np.ones((length, length), bool)
        allowed = allowed & xp.asarray(mask)[:, None] if padding else allowed

        def layer(x, weights):
            q, k, v = (x @ w for w in weights)
            scores = q @ k.swapaxes(1, 2) / 4
            if top == -1:
                scores = xp.where(allowed, scores, hidden)
                exps = xp.exp(scores - scores.max(-1, keepdims=True))
            else:  # Equal on paper, but the rounding now depends on every token of the batch.
                exps = xp.exp(scores - scores.max()) * allowed
            total = exps.sum(-1, keepdims=True)
            return x + exps / xp.where(total == 0, 1, total) @ v, None

        x = (xp.asarray(TABLE)[tokens] + PLACES[:length] * places).astype(dtype)
        weights = xp.asarray(WEIGHTS).astype(dtype)
        if scan:
            return jax.lax.scan(jax.checkpoint(layer), x, weights)[0]
        return layer(layer(x, weights[0])[0], weights[1])[0]

    return fn


def check(fn, causal=True, length=LENGTH):
    return jf.check(jax.jit(fn), vocab_size=VOCAB, length=length, causal=causal)


def mean(x, mask):
    return (x * mask[..., None]).sum(1) / jnp.maximum(mask.sum(1, keepdims=True), 1)


def leaking(fn, size, position):
    def leaky(tokens, mask):
        x = fn(tokens, mask)
        ahead = jnp.asarray(TABLE)[tokens[:, position + 1]] * mask[:, position + 1, None]
        return x.at[:, position].add((size * ahead).astype(x.dtype))

    return leaky


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("top", [-1, None], ids=["row maximum", "global maximum"])
def test_a_correct_function_passes(causal, dtype, top):
    report = check(transformer(causal, dtype=dtype, top=top, scan=True), causal)
    assert report.failed == []
    assert set(report.passed) == FROM_OUTPUTS - {"order" if causal else "causality"}


@pytest.mark.parametrize(
    ("name", "causal", "fn"),
    [
        ("causality", True, transformer(causal=False)),
        ("padding", False, transformer(causal=False, padding=False)),
        ("order", False, transformer(causal=False, places=False)),
        ("order", False, transformer(causal=False, places=False, dtype="bfloat16")),
        ("finite", False, transformer(causal=False, hidden=-np.inf)),
        ("batch", True, lambda t, m: (x := transformer()(t, m)) + 1e-4 * x.mean(0)),
        ("batch", True, lambda t, m: (x := transformer()(t, m)).at[2].add(x[5])),
    ],
)
def test_a_planted_fault_is_named_and_nothing_else(name, causal, fn):
    report = check(fn, causal)
    assert report.failed == [name]
    finding = report[name]
    assert all(text.split()[0] in str(report) for text in (finding.cause, finding.mend))


def test_a_causal_function_that_ignores_the_mask_is_caught_by_left_padding():
    report = check(transformer(padding=False))
    assert report.failed == ["padding"]
    assert "left padding" in report["padding"].evidence


def test_padding_that_is_zeroed_but_not_hidden_is_caught():
    def diluted(tokens, mask):
        x = (jnp.asarray(TABLE)[tokens] + PLACES[: tokens.shape[1]]) * mask[..., None]
        return jax.nn.softmax(x @ x.swapaxes(1, 2) / 16) @ x

    assert check(diluted, causal=False).failed == ["padding"]


@pytest.mark.parametrize("position", [0, 5, LENGTH - 2])
@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e-6), ("bfloat16", 1e-4)])
def test_a_faint_leak_at_one_position_is_found_and_placed(dtype, size, position):
    report = check(leaking(transformer(dtype=dtype), size, position))
    assert report.failed == ["causality"]
    assert f"moved position {position} " in report["causality"].evidence


def test_a_leak_far_below_the_rounding_noise_is_found():
    noisy = transformer(dtype="bfloat16", top=None)
    assert check(leaking(noisy, 1e-5, 7)).failed == ["causality"]


def test_every_position_of_a_long_sequence_is_probed():
    def fn(tokens, mask):
        return jnp.asarray(TABLE)[tokens]

    assert check(leaking(fn, 1e-4, 283), length=300).failed == ["causality"]


def test_dropout_left_on_is_not_blamed_on_the_other_checks():
    rng, fn = np.random.default_rng(0), jax.jit(transformer())

    def dropping(tokens, mask):
        x = fn(tokens, mask)
        return x * (rng.random(x.shape) > 0.1)

    report = jf.check(dropping, vocab_size=VOCAB, length=LENGTH, causal=True)
    assert report.failed == ["determinism"]
    assert {"causality", "padding", "batch"} <= set(report.not_checked)


@pytest.mark.parametrize("causal", [True, False])
def test_dropout_with_a_fixed_key_is_found(causal):
    def dropping(tokens, mask):
        x = transformer(causal)(tokens, mask)
        return x * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)

    assert check(dropping, causal).failed == ["determinism"]


@pytest.mark.parametrize(("keep", "expected"), [(0.9, ["determinism"]), (1.0, [])])
def test_a_fixed_dropout_mask_that_all_rows_share_is_found(keep, expected):
    def dropping(tokens, mask):
        x = transformer()(tokens, mask)
        return x * jax.random.bernoulli(jax.random.key(0), keep, x.shape[1:])

    assert check(dropping).failed == expected


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (transformer(xp=np), []),
        (transformer(xp=np, top=None), []),
        (transformer(xp=np, causal=False), ["causality"]),
        (transformer(causal=False), ["causality"]),
    ],
)
def test_functions_that_are_not_jitted_or_cannot_be(fn, expected):
    assert jf.check(fn, vocab_size=VOCAB, length=LENGTH, causal=True).failed == expected


@pytest.mark.parametrize(
    ("places", "pool", "expected"),
    [
        (True, mean, []),
        (True, lambda x, mask: x[:, 0], []),
        (False, lambda x, mask: x[:, 0], ["order"]),
        (True, lambda x, mask: x.mean(1), ["padding"]),
        (True, lambda x, mask: (x * mask[..., None]).mean(1), ["padding"]),
        (True, lambda x, m: (x * m[..., None]).sum(1) / m.sum(1, keepdims=True), ["finite"]),
    ],
)
def test_pooled_outputs(places, pool, expected):
    encoder = transformer(causal=False, places=places)
    # As many features as tokens, so the shape alone does not show that it is pooled.
    report = check(lambda t, m: pool(encoder(t, m), m), causal=False, length=WIDTH)
    assert report.failed == expected


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_a_constant_output_never_passes(value):
    report = check(lambda t, m: jnp.full((*t.shape, 4), value))
    assert (report.failed, report.passed, len(report.not_checked)) == ([], [], 10)


def test_an_output_of_nan_fails_only_finite():
    report = check(lambda t, m: jnp.full((*t.shape, 4), jnp.nan))
    assert (report.failed, report.passed) == (["finite"], [])


def test_a_report_is_json():
    values = json.loads(json.dumps(check(transformer(causal=False)).to_dict(), allow_nan=False))
    assert values["failed"] == ["causality"]
    assert list(values["checks"][0]) == ["name", "status", "evidence", "cause", "mend"]


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda tokens: tokens, {}, r"must take \(tokens, mask\)"),
        ("gpt2", {}, "Cannot check a str"),
        (lambda t, m: (TABLE[t], None), {}, "returned a tuple"),
        (lambda t, m: TABLE[t].swapaxes(0, 1), {}, r"shape \(12, 8, 16\)"),
        (lambda t, m: TABLE[t].sum(-1), {"causal": False}, "add an axis"),
        (lambda t, m: TABLE[t].sum(1), {"causal": True}, "pass causal=False"),
        (lambda t, m: t[..., None], {}, "returned int32"),
        (lambda t, m: TABLE[t], {"vocab_size": None}, "`vocab_size` must be"),
        (lambda t, m: TABLE[t], {"length": 1}, "`length` must be a whole number, 4 or more"),
    ],
)
def test_bad_input(fn, options, message):
    with pytest.raises(jf.InputError, match=message):
        jf.check(fn, **{"vocab_size": VOCAB, "length": LENGTH} | options)
