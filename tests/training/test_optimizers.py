import jax
import numpy as np
import optax
import pytest

import jaxformer as jf
from jaxformer.config import OptimizerConfig
from jaxformer.models import weight_specs
from jaxformer.training.optimizers import build_optimizer, schedule

MODEL = jf.LanguageModel(jf.ModelConfig(vocab_size=12, max_len=4, width=8, heads=2, layers=2))


def first_update(params, grads, **settings):
    config = OptimizerConfig(**{"learning_rate": 1.0, "warmup_steps": 0} | settings)
    optimizer = build_optimizer(config, 100, weight_specs(MODEL))
    updates = jax.jit(lambda p, g: optimizer.update(g, optimizer.init(p), p)[0])(params, grads)
    return jax.device_get(updates)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "cosine"}, {0: 0.1, 9: 1, 10: 1, 35: 0.853553, 60: 0.5, 110: 0}),
        ({"schedule": "linear", "final_rate_scale": 0.2}, {4: 0.5, 35: 0.8, 110: 0.2}),
        ({"schedule": "linear", "decay_fraction": 0.2}, {88: 1, 99: 0.5}),
        ({"schedule": "inverse_sqrt"}, {4: 0.5, 9: 1, 39: 0.5}),
        ({"schedule": "constant"}, {4: 0.5, 109: 1}),
    ],
)
def test_schedules(settings, expected):
    config = OptimizerConfig(warmup_steps=10, **settings)
    for steps in (np.array(list(expected)), jax.numpy.array(list(expected))):
        np.testing.assert_allclose(schedule(config, 110, steps), list(expected.values()), atol=1e-6)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_matrices_decay_and_stacked_gains_and_biases_do_not(name, random_variables):
    params = random_variables(MODEL)["params"]
    updates = first_update(params, jax.tree.map(np.zeros_like, params), name=name, weight_decay=0.1)
    for (path, update), value in zip(
        jax.tree.leaves_with_path(updates), jax.tree.leaves(params), strict=True
    ):
        decays = path[-1].key in ("kernel", "table")
        np.testing.assert_allclose(update, -0.1 * decays * np.asarray(value), rtol=1e-6)


def test_adamw_with_clipping_equals_that_of_optax(random_variables):
    params = random_variables(MODEL)["params"]
    numbers = {"weight_decay": 0.3, "clip_norm": 0.5, "beta1": 0.8, "beta2": 0.95, "eps": 1e-5}
    config = OptimizerConfig(schedule="constant", warmup_steps=0, **numbers)
    ours = build_optimizer(config, 9, weight_specs(MODEL))
    matrices = jax.tree.map_with_path(lambda path, _: path[-1].key in ("kernel", "table"), params)
    adamw = optax.adamw(1e-3, b1=0.8, b2=0.95, eps=1e-5, weight_decay=0.3, mask=matrices)
    theirs = optax.chain(optax.clip_by_global_norm(0.5), adamw)
    grads = [random_variables(MODEL, 1)["params"], jax.tree.map(lambda x: x / 1e3, params)]

    def second_update(optimizer):
        _, state = optimizer.update(grads[0], optimizer.init(params), params)
        return jax.tree.leaves(optimizer.update(grads[1], state, params)[0])

    for found, expected in zip(
        *jax.jit(lambda: (second_update(ours), second_update(theirs)))(), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-10)


def test_muon_orthogonalises_each_layers_kernels_and_leaves_the_rest_to_adam(random_variables):
    params, grads = (random_variables(MODEL, seed)["params"] for seed in (0, 1))
    scales = {"embedding_rate_scale": 3, "head_rate_scale": 0.5}
    updates = first_update(params, grads, name="muon", weight_decay=0, **scales)
    blocks = updates["decoder"]["blocks"]
    for layer, update in enumerate(blocks["ffn"]["up"]["kernel"]):
        u, _, v = np.linalg.svd(grads["decoder"]["blocks"]["ffn"]["up"]["kernel"][layer], False)
        # Five Newton-Schulz steps keep the directions, and bring each singular value near 1.
        values = u.T @ (-update / (0.2 * 32**0.5)) @ v.T
        np.testing.assert_allclose(values, np.eye(8), atol=0.35)
        np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-3)
    # Adam's first update is the rate times the gradient's sign.
    np.testing.assert_allclose(abs(updates["embedding"]["table"]), 3, rtol=1e-2)
    np.testing.assert_allclose(abs(updates["head"]["kernel"]), 0.5, rtol=1e-2)
    np.testing.assert_allclose(abs(blocks["ffn_norm"]["scale"]), 1, rtol=1e-2)
