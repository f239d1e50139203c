"""The chunked delta rule, against the recurrence that defines it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxformer.nn.kernels.delta_rule import gated_delta_rule

LENGTH = 45
# Documents start at the edge of a chunk, inside one, and twice within one.
DOCUMENTS = np.stack([np.searchsorted(s, np.arange(LENGTH), "right") for s in ([32], [3, 4, 40])])


def recurrence(query, key, value, log_decay, strength, state, documents):
    def step(state, token):
        q, k, v, decay, beta, start = token
        state = jnp.where(start[:, None, None, None], 0, state) * jnp.exp(decay)[..., None, None]
        write = beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, state))
        state += k[..., None] * write[..., None, :]
        return state, jnp.einsum("bhk,bhkv->bhv", q, state)

    tokens = [jnp.moveaxis(x, 2, 0) for x in (query, key, value, log_decay, strength)]
    state, outputs = jax.lax.scan(step, state, (*tokens, np.diff(documents, prepend=0).T > 0))
    return jnp.moveaxis(outputs, 0, 2), state


def with_gradients(rule):
    def scalar(inputs):
        results = rule(*inputs, DOCUMENTS)
        return sum(jnp.sin(3 * x).sum() for x in results), results

    return jax.jit(jax.grad(scalar, has_aux=True))


CHUNKED, PLAIN = with_gradients(gated_delta_rule), with_gradients(recurrence)


@pytest.mark.parametrize("case", ["usual", "one key, never forgotten", "sudden forgetting"])
def test_values_and_gradients_equal_the_recurrence(case):
    random = np.random.default_rng(0)
    query, key, value = (random.standard_normal((2, 2, LENGTH, n), np.float32) for n in (5, 5, 3))
    log_decay, strength = random.random((2, 2, 2, LENGTH), np.float32)
    log_decay *= -0.2
    if case == "one key, never forgotten":  # A power series for the inverse would overflow here.
        key[:], log_decay[:], strength[:] = 1, 0, 1
    if case == "sudden forgetting":  # Differences of running sums would lose the later decays.
        log_decay[..., 5] = -1e5
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    state = random.standard_normal((2, 2, 5, 3), np.float32)
    inputs = (query, key, value, log_decay, strength, state)
    for ours, theirs in zip(*(jax.tree.leaves(f(inputs)) for f in (CHUNKED, PLAIN)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=3e-5 * np.abs(theirs).max(), equal_nan=False)
