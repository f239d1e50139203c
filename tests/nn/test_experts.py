"""The layer of experts against a dense loop, and its losses against arithmetic."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.config.moe import MoeConfig
from jaxformer.nn import Experts, MixtureOfExperts, routing
from jaxformer.nn.layer import Layer, running
from jaxformer.nn.runtime import resolve

DEEPSEEK = {
    "router": "sigmoid",
    "groups": 3,
    "top_groups": 2,
    "routed_scale": 2.5,
    "top_k": 3,
    "shared_experts": 2,
    "balance_bias": True,
}
QWEN = {"renormalize": False, "shared_experts": 1, "shared_width": 7, "shared_gate": True}
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((3, 21, 10), np.float32)
REAL = np.arange(21) < np.array([[21], [4], [0]])


def build(ffn="swiglu", **moe):
    config = jf.ModelConfig(
        width=10, heads=2, ffn=ffn, ffn_width=6, bias=ffn != "swiglu", moe={"experts": 9, **moe}
    )
    layer, draw = MixtureOfExperts(config), np.random.default_rng(1).standard_normal
    shapes = jax.eval_shape(layer.init, jax.random.key(0), X)["params"]
    return layer, jax.tree.map(lambda leaf: draw(leaf.shape, np.float32) / 3, shapes)


def in_layer(method="loop", padding=None):
    runtime = dataclasses.replace(resolve(), grouped_matmul=method)
    return running(Layer(runtime, jnp.int32(0), padding))


def dense_ffn(params, x):
    def project(name, x):
        return x @ params[name]["kernel"] + params[name].get("bias", 0)

    up = project("up", x)
    return project("down", up * jax.nn.silu(project("gate", x)) if "gate" in params else up.clip(0))


def dense_loop(moe, params, x):
    """Every expert on every token, times a weight that is 0 for those not chosen."""
    logits = x @ params["router"]["kernel"]
    scores = jax.nn.softmax(logits) if moe.router == "softmax" else jax.nn.sigmoid(logits)
    ranks = scores + params.get("balance_bias", 0)
    if moe.groups > 1:
        groups = jnp.sort(ranks.reshape(*x.shape[:2], moe.groups, -1))[..., -2:].sum(-1)
        kept = groups >= jnp.sort(groups)[..., -moe.top_groups, None]
        ranks = jnp.where(kept.repeat(moe.experts // moe.groups, -1), ranks, -9)
    weights = scores * (ranks >= jnp.sort(ranks)[..., -moe.top_k, None])
    if moe.renormalize is not False and moe.top_k > 1:
        weights /= weights.sum(-1, keepdims=True)
    each = jax.vmap(dense_ffn, (0, None))(params["experts"], x)
    y = moe.routed_scale * sum(weights[..., e, None] * each[e] for e in range(moe.experts))
    if moe.shared_experts:
        gate = jax.nn.sigmoid(x @ params["shared_gate"]["kernel"]) if moe.shared_gate else 1
        y += gate * dense_ffn(params["shared"], x)
    return y


@functools.partial(jax.jit, static_argnums=0)
def value_and_gradients(function, params):
    y, back = jax.vjp(function, params, X)
    return y, back(jnp.cos(X))


def assert_close(found, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=2e-5), found, expected
    )


@pytest.mark.parametrize(
    ("method", "ffn", "moe"),
    [
        ("loop", "swiglu", DEEPSEEK),
        ("loop", "relu", {"top_k": 1}),
        ("batched", "relu", QWEN),
        ("ragged", "relu", {}),
    ],
)
def test_values_and_gradients_are_those_of_a_dense_loop(method, ffn, moe):
    layer, params = build(ffn, **moe)
    with in_layer(method):
        found = value_and_gradients(lambda p, x: layer.apply({"params": p}, x), params)
    assert_close(
        found, value_and_gradients(functools.partial(dense_loop, layer.config.moe), params)
    )
    assert abs(found[1][0]["router"]["kernel"]).max() > 0.01


@pytest.mark.parametrize("method", ["loop", "batched", "ragged"])
def test_no_token_is_dropped_however_uneven_the_load(method):
    """Under vmap: all to one expert, one past a whole tile for some, and none to any."""
    layer, params = build("relu")
    tokens, params = np.arange(63).reshape(3, 21, 1), params["experts"]
    chosen = np.stack([0 * tokens + 8, tokens // 17, tokens % 9, 0 * tokens - 1])
    copies = jax.tree.map(lambda x: np.stack([x] * 4), ({"params": params}, X))
    with in_layer(method):
        found = jax.jit(jax.vmap(Experts(layer.config).apply))(*copies, chosen, 0.0 * chosen + 1)
    each = np.asarray(jax.jit(jax.vmap(dense_ffn, (0, None)))(params, X))
    assert_close(found, sum((chosen == e) * each[e] for e in range(9)))


def test_padding_counts_in_no_loss_and_spoils_nothing():
    layer, params = build(balance_bias=True, balance_loss=0.5, z_loss=0.25)
    apply = functools.partial(layer.apply, mutable=["losses", "metrics"])
    with in_layer(padding=REAL):
        y, sown = jax.jit(apply)({"params": params}, np.where(REAL[..., None], X, np.nan))
    assert np.isfinite(y[REAL]).all()
    logits = X @ params["router"]["kernel"]
    totals = np.exp(logits).sum(-1, keepdims=True)
    probabilities = np.exp(logits) / totals
    picked = np.eye(9)[np.argsort(probabilities + params["balance_bias"])[..., -2:]].sum(-2)
    rows = [
        (picked[i, :n].mean(0) / 2, probabilities[i, :n].mean(0)) for i, n in enumerate((21, 4))
    ]
    balance = np.dot([21, 4], [9 * shares @ mean for shares, mean in rows])
    assert_close(sown["losses"]["balance_loss"], ((0.5 * balance, 25),))
    assert_close(sown["losses"]["router_z_loss"], ((0.25 * (np.log(totals[REAL]) ** 2).sum(), 25),))
    assert_close(sown["metrics"]["expert_load"], ((picked[REAL].sum(0), 50),))


@pytest.mark.parametrize(("over", "expected"), [("row", 1.8), ("batch", 1.0)])
def test_rows_that_each_favour_an_expert_are_balanced_only_together(over, expected):
    moe = MoeConfig(experts=2, top_k=1, balance_over=over)
    logits = np.log([[[0.9, 0.1]] * 3, [[0.1, 0.9]] * 3])
    loss = jax.jit(lambda x: routing.balance_loss(moe, routing.route(moe, x), x[..., 0] < 0))
    total, tokens = loss(logits)
    assert total / tokens == pytest.approx(expected)


def test_sigmoid_scores_that_round_to_zero_still_give_weights():
    moe = MoeConfig(experts=2, router="sigmoid")
    routes = jax.jit(functools.partial(routing.route, moe))(np.array([-200.0, -201.0]))
    np.testing.assert_allclose(routes.weights, [0.731, 0.269], atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"moe": {"experts": 1}}, r"top_k \(2\) is more than model.moe.experts \(1\)"),
        ({"moe": {"experts": 8, "groups": 3}}, r"groups \(3\) does not divide"),
        ({"moe": {"experts": 8, "groups": 2}}, "set model.moe.top_groups"),
        ({"moe": {"experts": 8, "top_groups": 2}}, r"top_groups \(2\) is more than"),
        ({"moe": {"experts": 8, "groups": 8, "top_groups": 1}}, "more than the 1 experts"),
        ({"moe": {"experts": 8, "shared_gate": True}}, "no shared expert"),
        ({"moe": {"experts": 8}, "ffn": "none"}, "model.ffn is 'none'"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(jf.InputError, match=message):
        jf.ModelConfig(**changes)
