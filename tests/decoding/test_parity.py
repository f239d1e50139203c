"""The same tokens and scores as transformers' `generate`, on small random models."""

import numpy as np
import pytest

import jaxformer as jf
from jaxformer.decoding.sampler import truncate
from jaxformer.hub import import_model

pytestmark = pytest.mark.parity

TOKENS = np.random.default_rng(0).integers(3, 12, (8, 5))
MASK = np.arange(5) >= np.array([0, 1, 2, 3, 0, 1, 2, 3])[:, None]
NEW = 10
RULES = [
    ({}, {}),
    ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
    ({"no_repeat_ngram": 2}, {"no_repeat_ngram_size": 2}),
    ({"min_new_tokens": 6, "banned_ids": [5]}, {"min_new_tokens": 6, "suppress_tokens": [5]}),
]


@pytest.fixture(scope="module", params=["gpt2", "t5"])
def pair(request, tmp_path_factory):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    ids = {"vocab_size": 12, "eos_token_id": 2, "pad_token_id": 0, "bos_token_id": 1}
    if request.param == "gpt2":
        config = hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, initializer_range=0.3, **ids)
        theirs, start = hf.GPT2LMHeadModel(config), []
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        config = hf.T5Config(**sizes, **ids, decoder_start_token_id=0)
        theirs, start = hf.T5ForConditionalGeneration(config), [0]
    folder = tmp_path_factory.mktemp(request.param)
    theirs.eval().save_pretrained(folder)
    model, variables, *_ = import_model(str(folder), jf.RuntimeConfig())

    def ours(function, **options):
        options |= {"max_new_tokens": NEW, "start_ids": start, "stop_ids": 2}
        return function(model, variables, TOKENS, MASK, **options)

    def reference(**options):
        """One row at a time, with no padding."""
        options |= {"max_new_tokens": NEW, "return_dict_in_generate": True, "output_scores": True}
        for row, real in zip(TOKENS, MASK, strict=True):
            inputs = torch.tensor(row[real][None])
            found = theirs.generate(inputs, attention_mask=torch.ones_like(inputs), **options)
            rows = found.sequences[:, len(start) or real.sum() :].tolist()
            yield [r[: r.index(2) + 1] if 2 in r else r for r in rows], found

    return ours, reference


@pytest.mark.parametrize(("rules", "their_rules"), RULES)
def test_greedy(pair, rules, their_rules):
    found = pair[0](jf.generate, **rules)
    for i, (expected, _) in enumerate(pair[1](do_sample=False, **their_rules)):
        assert [found.tokens[i].tolist()[: found.lengths[i]]] == expected


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize(("rules", "their_rules"), RULES)
def test_beam_search(pair, penalty, rules, their_rules):
    found = pair[0](jf.beam_search, beam_size=3, n_best=3, length_penalty=penalty, **rules)
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": penalty}
    for i, (expected, output) in enumerate(pair[1](**options, **their_rules)):
        rows = zip(found.tokens[i].tolist(), found.lengths[i].tolist(), strict=True)
        assert [ids[:length] for ids, length in rows] == expected
        np.testing.assert_allclose(found.scores[i], output.sequences_scores, atol=1e-4)


@pytest.mark.parametrize(("top_k", "top_p"), [(40, 1.0), (500, 0.9), (20, 0.5)])
def test_top_k_and_top_p(top_k, top_p):
    import torch
    import transformers as hf

    logits = np.random.default_rng(0).normal(0, 3, (16, 500)).astype(np.float32)
    expected = hf.TopKLogitsWarper(top_k)(None, torch.tensor(logits))
    expected = hf.TopPLogitsWarper(top_p)(None, expected)
    np.testing.assert_array_equal(truncate(logits, top_k, top_p), expected)
