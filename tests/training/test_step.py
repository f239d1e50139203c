import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxformer as jf

SGD = optax.sgd(1.0)


def scaled(params, batch, key):
    """Each token's loss is its value times the one parameter."""
    return (params * batch["values"] * batch["weights"]).sum(), batch["weights"].sum()


UNEVEN = {
    "values": np.array([[4, 9, 9], [2, 2, 2], [7, 7, 7], [7, 7, 7]], np.float32),
    "weights": np.array([[1, 0, 0], [1, 1, 1], [0, 0, 0], [0, 0, 0]], np.float32),
}


@pytest.mark.parametrize("micro_batches", [1, 2, 4])
def test_accumulation_divides_once(micro_batches):
    step = jf.make_train_step(scaled, SGD, micro_batches=micro_batches)
    state, metrics = step(jf.TrainState.create(jnp.float32(1), SGD), UNEVEN)
    assert (metrics["loss"], metrics["weight"], state.params, state.step) == (2.5, 4, -1.5, 1)


def test_a_batch_of_padding_changes_nothing():
    batch = UNEVEN | {"weights": np.zeros((4, 3), np.float32)}
    state, metrics = jf.make_train_step(scaled, SGD)(jf.TrainState.create(1.0, SGD), batch)
    assert (state.params, metrics["loss"], metrics["skipped"]) == (1, 0, False)


def test_the_state_is_donated_but_not_the_callers_parameters():
    params = jnp.ones(3)
    state = jf.TrainState.create(params, SGD)
    jf.make_train_step(scaled, SGD)(state, UNEVEN)
    assert state.params.is_deleted()
    assert not params.is_deleted()


@pytest.mark.parametrize(
    ("loss", "rate"),
    [(lambda p: p + jnp.nan, 1.0), (lambda p: jnp.sqrt(p - 1), 1.0), (lambda p: p, np.inf)],
    ids=["loss", "gradient", "update"],
)
def test_what_is_not_finite_never_reaches_the_state(loss, rate):
    optimizer = optax.adam(rate)
    step = jf.make_train_step(lambda params, batch, key: (loss(params), 1), optimizer)
    state = jf.TrainState.create(jnp.float32(1), optimizer)
    for _ in range(30):
        state, metrics = step(state, {})
    assert (metrics["skipped"], state.step, state.params) == (True, 30, 1)
    assert not any(jax.tree.leaves(state.opt_state))


def test_keys_differ_across_seeds_steps_and_micro_batches():
    def noise(params, batch, key):
        return (params * batch[0] * jax.random.uniform(key)).sum(), 0.5

    step, draws = jf.make_train_step(noise, SGD, micro_batches=2), []
    for seed in (0, 1, 0):
        state = jf.TrainState.create(jnp.zeros(2), SGD, seed)
        for _ in range(2):
            state, _ = step(state.replace(params=jnp.zeros(2)), np.eye(2))
            draws += state.params.tolist()
    assert len(set(draws[:8])) == 8
    assert draws[8:] == draws[:4]


def test_misuse_is_explained():
    state = jf.TrainState.create(1.0, SGD)
    with pytest.raises(jf.InputError, match="two scalars"):
        jf.make_train_step(lambda params, batch, key: params, SGD)(state, {})
    with pytest.raises(jf.InputError, match="3 micro-batches"):
        jf.make_train_step(scaled, SGD, micro_batches=3)(state, UNEVEN)
