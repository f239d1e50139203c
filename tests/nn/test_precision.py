"""`runtime.precision=float32` in the programs that a TPU and a GPU would be given."""

import base64
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.api.resolve import without_data
from jaxformer.distributed.mesh import build_mesh
from jaxformer.models import param_shapes
from jaxformer.tasks import TASKS
from jaxformer.training.compiled_step import CompiledStep

SMALL = jf.ModelConfig(vocab_size=11, max_len=128, width=16, layers=2, heads=2)
TOKENS = jax.ShapeDtypeStruct((2, 128), jnp.int32)


@jax.custom_vjp
def by_hand(x, kernel):
    return x @ kernel


by_hand.defvjp(
    lambda x, kernel: (x @ kernel, (x, kernel)),
    lambda saved, d: (d @ saved[1].T, jnp.einsum("bti,bto->io", saved[0], d)),
)


class Plain(nn.Module):
    config: jf.ModelConfig

    @nn.compact
    def __call__(self, x, **options):
        x = nn.Conv(self.config.width, (3,), padding="CAUSAL")(nn.Dense(8)(x))
        kernel = self.param("kernel", nn.initializers.normal(), (x.shape[-1],) * 2)
        return by_hand(x, kernel) if self.config.options.get("by_hand") else x @ kernel


@pytest.fixture(autouse=True)
def as_users_have_it():
    jf.register("ffn", "plain_products", Plain)
    with jax.default_matmul_precision(None):  # The other tests ask for the highest.
        yield


def lowered(function, platform, *inputs):
    return jax.export.export(jax.jit(function), platforms=[platform])(*inputs).mlir_module()


def exactness(text):
    """Whether each product of the program is asked for in full float32."""
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return {line.count("HIGHEST") == 2 and "bf16" not in line for line in lines}


def gradient(model, platform, tokens=1):
    loss = jax.grad(lambda p, *x: model.apply({"params": p}, *x).sum())
    return lowered(loss, platform, param_shapes(model), *[TOKENS] * tokens)


@pytest.mark.parametrize(
    ("family", "changes", "runtime", "platform"),
    [
        (jf.LanguageModel, {"ffn": "plain_products"}, {"scan": True, "remat": True}, "tpu"),
        (jf.Seq2Seq, {"layers": 1}, {"kernel": "blockwise"}, "cuda"),
        (lambda c, r: jf.Classifier(c, 3, r), {"pooler": True, "layers": 1}, {}, "cuda"),
    ],
)
def test_every_product_of_apply_and_its_gradient(family, changes, runtime, platform):
    model = family(SMALL.replace(**changes), jf.RuntimeConfig(precision="float32", **runtime))
    assert exactness(gradient(model, platform, 1 + (family is jf.Seq2Seq))) == {True}


def test_splash_in_both_passes(monkeypatch):
    monkeypatch.setattr("jaxformer.nn.runtime.platform", lambda: "tpu")
    text = gradient(jf.LanguageModel(SMALL, jf.RuntimeConfig(precision="float32")), "tpu")
    kernels = [base64.b64decode(body) for body in re.findall(r"body\\22: ?\\22([\w+/=]+)", text)]
    assert len(kernels) == 3 and all(b"contract_precision<fp32>" in each for each in kernels)
    assert exactness(text) == {True}


def test_the_train_step_with_a_plug_in_s_own_gradient(tiny):
    changes = {"model.ffn": "plain_products", "model.options.by_hand": True}
    config, model = without_data(tiny(**changes, **{"runtime.precision": "float32"}))
    compiled = CompiledStep(config, model, build_mesh(config.mesh))
    batch = compiled.abstract_batch(TASKS["lm"].batch_shapes(config))
    assert exactness(lowered(compiled.step, "tpu", compiled.abstract_state, batch)) == {True}


def test_bfloat16_and_a_caller_s_own_choice_stay_fast():
    def products(precision):
        model = jf.LanguageModel(SMALL.replace(layers=1), jf.RuntimeConfig(precision=precision))
        return lowered(model.apply, "tpu", {"params": param_shapes(model)}, TOKENS)

    assert "HIGHEST" not in products("bfloat16")
    with jax.default_matmul_precision("tensorfloat32"):
        assert "HIGHEST" not in products("float32")


@pytest.mark.slow
def test_a_cpu_computes_the_same_bits(random_variables):
    tokens = np.random.default_rng(0).integers(0, 11, (2, 128))

    def gradients(precision):
        model = jf.LanguageModel(SMALL.replace(layers=1), jf.RuntimeConfig(precision=precision))
        loss = jax.value_and_grad(lambda v: (model.apply(v, tokens) ** 2).mean())
        return jax.jit(loss)(random_variables(model))

    jax.tree.map(np.testing.assert_array_equal, gradients("auto"), gradients("float32"))
