"""`jaxformer.trace` with `edit` and `keep`: each edit equals a change to weights or input."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.config.registry import load_plugin

CONFIG = jf.ModelConfig(vocab_size=11, max_len=8, width=8, layers=2, heads=2, bias=False)
TOKENS = np.array([[2, 3, 4, 5, 6], [7, 8, 9, 1, 0]])
SCANNED = jf.LanguageModel(CONFIG, jf.RuntimeConfig(scan=True))


def scaled(variables, group, path, index, factor):
    """A copy of the variables with some entries of one stacked kernel multiplied."""
    copy = jax.tree.map(np.array, variables)
    part, projection = path.split("/")
    copy["params"]["decoder"][group][part][projection]["kernel"][index] *= factor
    return copy


@pytest.mark.parametrize("scan", [True, False])
def test_edits_equal_the_same_changes_to_the_weights(scan, random_variables):
    config = CONFIG.replace(layers=4, position="rope", layer_pattern=[{}, {"ffn_width": 12}])
    model = jf.LanguageModel(config, jf.RuntimeConfig(scan=scan, remat=True))
    variables = changed = random_variables(model)
    second_head, units = np.array([1.0, 3.0])[:, None, None], np.arange(12) % 3
    every = slice(None)
    edits = {
        "0.attention.queries": (
            second_head,
            "blocks",
            "attention/query",
            (0, every, slice(4, 8)),
            3,
        ),
        "2.attention.keys": (second_head, "blocks", "attention/key", (1, every, slice(4, 8)), 3),
        "1.attention.values": (-1, "blocks_1", "attention/value", 0, -1),
        "0.attention.heads": (second_head, "blocks", "attention/out", (0, slice(4, 8)), 3),
        "2.attention.heads": (0.5, "blocks", "attention/out", 1, 0.5),
        "3.attention.weights": (second_head, "blocks_1", "attention/out", (1, slice(4, 8)), 3),
        "3.ffn.hidden": (units, "blocks_1", "ffn/down", 1, units[:, None]),
        "2.ffn.update": (0, "blocks", "ffn/down", 1, 0),
    }
    for _, *change in edits.values():
        changed = scaled(changed, *change)
    edit = {f"decoder.{name}": lambda x, by=by: x * by for name, (by, *_) in edits.items()}

    @jax.jit
    def run(variables, changed):
        return jf.trace(model, variables, TOKENS, edit=edit), model.apply(changed, TOKENS)

    (logits, seen), expected = run(variables, changed)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert not np.any(seen["decoder.2.ffn.update"]) and np.all(seen["decoder.0.ffn.update"])


def test_a_whole_stream_from_another_row_gives_that_rows_logits(random_variables):
    names = ["decoder.embedding", "decoder.1.input", "decoder.0.output", "decoder.output"]

    @jax.jit
    def run(variables):
        edits = [{}, *({name: lambda x: x[::-1]} for name in names)]
        return [jf.trace(SCANNED, variables, TOKENS, edit=edit)[0] for edit in edits]

    plain, *swapped = run(random_variables(SCANNED))
    for logits in swapped:
        np.testing.assert_allclose(logits, plain[::-1], atol=1e-5)


def test_an_edit_composes_with_vmap_and_grad(random_variables):
    variables = random_variables(SCANNED)

    def logit(gain):
        edit = {"decoder.0.attention.heads": lambda x: gain * x}
        return jf.trace(SCANNED, variables, TOKENS, edit=edit, keep=[])[0][0, -1, 3]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(logit)))(jnp.array([0.99, 1.0, 1.01]))
    assert abs(slopes[1]) > 0.01
    np.testing.assert_allclose(slopes[1], (values[2] - values[0]) / 0.02, rtol=0.02)


@pytest.mark.parametrize("attention", ["latent", "gated_delta"])
def test_other_mixers_and_the_router_can_be_edited(attention, random_variables):
    moe = {"experts": 3, "top_k": 1, "router": "softmax" if attention == "latent" else "sigmoid"}
    model = jf.LanguageModel(CONFIG.replace(layers=1, attention=attention, moe=moe))
    variables = random_variables(model)
    edit = {
        "decoder.0.attention.values": jnp.zeros_like,
        "decoder.0.ffn.router_probabilities": lambda p: jnp.roll(p, 1, axis=-1),
    }
    changed = scaled(variables, "blocks", "attention/out", 0, 0)
    router = changed["params"]["decoder"]["blocks"]["ffn"]["router"]
    router["kernel"] = np.roll(router["kernel"], 1, axis=-1)
    run = jax.jit(lambda a, b: (jf.trace(model, a, TOKENS, edit=edit), model.apply(b, TOKENS)))
    (logits, seen), expected = run(variables, changed)
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert not np.any(seen["decoder.0.attention.heads"])


def test_only_what_is_asked_for_leaves_the_layers(random_variables):
    def run(variables):
        return jf.trace(SCANNED, variables, TOKENS, keep=["decoder.*.ffn.hidden", "*.embedding"])

    program, (_, seen) = jax.make_jaxpr(run, return_shape=True)(random_variables(SCANNED))
    assert set(seen) == {"decoder.0.ffn.hidden", "decoder.1.ffn.hidden", "decoder.embedding"}
    (scan,) = [step for step in program.eqns if step.primitive.name == "scan"]
    assert [out.aval.shape for out in scan.outvars] == [(2, 5, 8), (2, 2, 5, 32)]


def test_a_module_of_ones_own_is_traced_by_its_paths():
    class Mine(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = jf.nn.record(self, "patches", nn.Dense(8)(x))
            return jf.nn.Block(CONFIG, name="last")(jf.nn.Stack(CONFIG, name="body")(x))

    x = np.random.default_rng(0).standard_normal((1, 3, 2), np.float32)
    edit = {"patches": jnp.ones_like, "body.1.output": lambda x: x + 1, "last.output": jnp.negative}

    @jax.jit
    def run(key):
        return jf.trace(Mine(), Mine().init(key, x), x, edit=edit)

    y, seen = jax.device_get(run(jax.random.key(0)))
    assert np.all(seen["patches"] == 1)
    added = {n: seen[f"{n}.attention.update"] + seen[f"{n}.ffn.update"] for n in ("body.1", "last")}
    np.testing.assert_allclose(
        seen["body.1.output"], seen["body.1.input"] + added["body.1"] + 1, atol=1e-5
    )
    np.testing.assert_allclose(y, -(seen["body.output"] + added["last"]), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": {"decoder.1.attention.head": abs}}, "Did you mean 'decoder.1.attention.heads'"),
        ({"edit": {"decoder.2.output": abs}}, "no activation called 'decoder.2.output'"),
        ({"keep": "encoder.*.values"}, "no activation called 'encoder"),
        ({"edit": {"decoder.output": np.zeros(3)}}, "maps names to functions"),
        ({"edit": {"decoder.0.input": lambda x: x[0]}}, r"shape, \(2, 5, 8\), not \(5, 8\)"),
        ({"edit": {"decoder.0.input": lambda x: None}}, "not NoneType"),
        ({"edit": {"decoder.0.ffn.sown": abs}}, "jaxformer.nn.record"),
        ({"edit": {"decoder.0.attention.weights": abs}}, "read but not edited"),
    ],
)
def test_an_edit_that_would_do_nothing_is_an_error(options, message):
    class Sowing(nn.Module):
        config: jf.ModelConfig

        def __call__(self, x, train=False):
            self.sow("intermediates", "sown", x)
            return x

    jf.register("ffn", "sowing", Sowing)
    load_plugin(Path(__file__).parents[2] / "examples" / "differential_attention.py")
    model = SCANNED.clone(config=CONFIG.replace(ffn="sowing", attention="differential"))
    with pytest.raises(jf.InputError, match=message):
        jax.eval_shape(
            lambda key: jf.trace(model, model.init(key, TOKENS), TOKENS, **options),
            jax.random.key(0),
        )
