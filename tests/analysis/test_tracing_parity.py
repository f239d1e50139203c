"""Traced weights and the logit lens of imported models, against transformers."""

import functools

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.analysis.measuring import measure
from jaxformer.hub import import_model

pytestmark = pytest.mark.parity

SIZES = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 16, "vocab_size": 30}
SPREAD = {"initializer_range": 0.3}  # Enough for the heads to differ.
FAMILIES = {
    "gpt2": ("AutoModelForCausalLM", SPREAD | {"bos_token_id": 1, "eos_token_id": 1}),
    "llama": ("AutoModelForCausalLM", SPREAD | {"num_key_value_heads": 2, "intermediate_size": 8}),
    "bert": ("AutoModelForSequenceClassification", SPREAD | {"intermediate_size": 8}),
    "t5": ("AutoModelForSeq2SeqLM", {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 3}),
}
TOKENS, TARGET = np.array([[3, 9, 4, 7, 5], [8, 6, 2, 0, 0]]), np.array([[0, 4, 5], [0, 7, 3]])


def imported(family, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    auto, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    theirs = getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()
    theirs.requires_grad_(False).save_pretrained(folder)
    return theirs, *import_model(str(folder), jf.RuntimeConfig())[:2]


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_match(family, tmp_path):
    import torch

    theirs, model, variables = imported(family, tmp_path)
    given = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).astype(int)}
    inputs = (TOKENS, TOKENS > 0)
    names = {f"{'encoder' if family == 'bert' else 'decoder'}.{{}}.attention": "attentions"}
    if family == "t5":
        given["decoder_input_ids"], inputs = TARGET, (TOKENS, TARGET, TOKENS > 0)
        names = {
            "encoder.{}.attention": "encoder_attentions",
            "decoder.{}.attention": "decoder_attentions",
            "decoder.{}.cross_attention": "cross_attentions",
        }
    expected = theirs(**{k: torch.tensor(v) for k, v in given.items()}, output_attentions=True)
    _, seen = jax.jit(functools.partial(jf.trace, model))(variables, *inputs)
    for name, field in names.items():
        assert len(expected[field]) >= 2
        for layer, weights in enumerate(expected[field]):
            ours = np.asarray(seen[name.format(layer) + ".weights"])
            assert ours.shape == weights.shape
            np.testing.assert_allclose(ours[0], weights[0], atol=1e-5)
            # Positions mean nothing at padding, so only the real queries are compared.
            np.testing.assert_allclose(ours[1, :, :3], weights[1, :, :3], atol=1e-5)


def test_the_lens_and_the_stream_match(tmp_path):
    import torch

    theirs, model, variables = imported("gpt2", tmp_path)
    states = theirs(torch.tensor(TOKENS[:1]), output_hidden_states=True).hidden_states
    found = measure(model, variables, TOKENS[:1])
    for depth, state in enumerate(states[:-1]):  # Their last state is past the final norm.
        best = theirs.lm_head(theirs.transformer.ln_f(state[0])).softmax(-1).topk(5)
        np.testing.assert_allclose(found["lens"][0][depth], best.values, atol=1e-5)
        np.testing.assert_array_equal(found["lens"][1][depth], best.indices)
        np.testing.assert_allclose(found["decoder.stream"][depth], state[0].norm(dim=-1), rtol=1e-5)
