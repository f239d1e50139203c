import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf


class Bigram(jf.LanguageModel):
    """A model whose logits are a row of a table, chosen by the latest token."""

    def hidden(self, tokens, mask=None, *, cache):
        return tokens, cache.claim(mask, jnp.zeros_like(tokens))

    def logits(self, hidden):
        return self.get_variable("params", "table")[hidden]


@pytest.fixture(scope="session")
def bigram():
    """Makes (model, variables) from a table of next-token probabilities."""

    def make(probabilities):
        with np.errstate(divide="ignore"):
            table = np.log(np.asarray(probabilities, np.float32))
        config = jf.ModelConfig(vocab_size=len(table), width=2, heads=1, layers=1, max_len=64)
        return Bigram(config), {"params": {"table": table, "decoder": {"blocks": ()}}}

    return make


@pytest.fixture(scope="session")
def lm(random_variables):
    model = jf.LanguageModel(jf.ModelConfig(vocab_size=24, max_len=16, width=16, heads=2, layers=2))
    return model, random_variables(model)


@pytest.fixture(scope="session")
def seq2seq(random_variables):
    config = jf.ModelConfig.original(vocab_size=24, width=16, heads=2, layers=1)
    model = jf.Seq2Seq(config.replace(scale_embeddings=False, norm_placement="pre"))
    return model, random_variables(model)


@pytest.fixture(scope="session")
def next_logits():
    """The logits after a list of ids, from the model's plain forward pass with no cache."""
    forward = jax.jit(lambda model, *inputs: model.apply(*inputs), static_argnums=0)

    def padded(ids):
        return np.pad(ids, (0, 16 - len(ids)))[None], np.arange(16)[None] < len(ids)

    def run(model, variables, ids, source=None):
        inputs = padded(ids)
        if source is not None:
            inputs = [x for pair in zip(padded(source), inputs, strict=True) for x in pair]
        return np.asarray(forward(model, variables, *inputs))[0, len(ids) - 1]

    return run


@pytest.fixture
def compilations():
    """A list that grows by one for each program that is lowered, in this test."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
