"""The patching sweep, against single edits and against PyTorch hooks on GPT-2."""

import json

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.analysis import patching
from jaxformer.reports.style import png_bytes

TEXTS = ("a$b$c", "a$d$c")
ANSWERS = {"answer": "b", "wrong": "d"}
GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, random_variables):
    tokenizer = jf.Tokenizer.train("char", TEXTS)
    sizes = {"max_len": 8, "width": 8, "layers": 2, "heads": 4, "layer_pattern": [{}, {"heads": 2}]}
    model = jf.LanguageModel(jf.ModelConfig(vocab_size=tokenizer.vocab_size, **sizes))
    path = tmp_path_factory.mktemp("patching") / "model"
    jf.save(path, model, random_variables(model), tokenizer)
    return path


def test_each_cell_is_that_one_patch_and_the_sweep_compiles_once(folder, monkeypatch):
    monkeypatch.setattr(patching, "BATCH_TOKENS", 20)
    loaded, before = jf.load(folder), patching._patched._cache_size()
    found = jf.patch(loaded, *TEXTS, **ANSWERS)
    assert patching._patched._cache_size() == before + 1
    assert np.isnan(found.effects).tolist() == [[False] * 4, [False, False, True, True]]
    json.dumps(found.to_dict(), allow_nan=False)

    tokens, (b, d) = np.array(loaded.tokenizer.encode_batch(TEXTS)), loaded.tokenizer.encode("bd")

    @jax.jit
    def differences(variables):
        def run(edit):
            logits = jf.trace(loaded.model, variables, tokens, edit=edit)[0][:, -1]
            return logits[:, b] - logits[:, d]

        return run({}), run({"decoder.1.attention.heads": lambda x: x.at[1, 1].set(x[0, 1])})

    (clean, corrupt), (_, patched) = differences(loaded.variables)
    expected = [clean, corrupt, (patched - corrupt) / (clean - corrupt)]
    np.testing.assert_allclose(
        [found.clean, found.corrupt, found.effects[1, 1]], expected, atol=1e-4
    )
    assert png_bytes(found.figure(), dpi=30)


def test_the_command_sweeps_the_stream_by_position(folder, cli, tmp_path):
    texts = ["--clean", TEXTS[0], "--corrupt", TEXTS[1], "--answer", "b", "--wrong", "d"]
    command = ["patch", folder, *texts, "--activation", "input"]
    found = json.loads(cli(*command, "--json", "--out", tmp_path / "map.svg").stdout)
    # At first, all of the difference is in the token that differs. It never moves to the left.
    np.testing.assert_allclose(found["effects"][0], [0, 0, 1, 0, 0], atol=1e-4)
    np.testing.assert_allclose(found["effects"][1][:2], 0, atol=1e-4)
    assert (tmp_path / "map.svg").stat().st_size
    assert "    0         2    +1.000  b" in cli(*command).stdout
    assert cli(*command, "--out", "map.gif").exit_code == 2


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (("abc", "ab"), {}, "same number of tokens"),
        (("abc", "abc"), {}, "are the same"),
        (("a" * 9, "b" * 9), {}, "context is 8"),
        (TEXTS, {"answer": "ab"}, "one known token"),
        (TEXTS, {"answer": "z"}, "one known token"),
        (TEXTS, {"activation": "attention.head"}, "Did you mean 'attention.heads'"),
    ],
)
def test_mistakes_are_named(folder, texts, options, message):
    with pytest.raises(jf.InputError, match=message):
        jf.patch(folder, *texts, **ANSWERS | options)


@pytest.mark.parity
@pytest.mark.pretrained
def test_gpt2s_indirect_object_heads_are_found_as_by_pytorch_hooks():
    import torch
    import transformers

    clean = "<|endoftext|>When Mary and John went to the store, John gave a drink to"
    swapped = clean.replace(", John", ", Mary")
    loaded = jf.load(GPT2)
    found = jf.patch(loaded, clean, swapped, answer=" Mary", wrong=" John")
    # Wang et al. (arXiv 2211.00593): name movers, S-inhibition heads and negative name movers.
    helping = {cell[:2] for cell in found.strongest(15) if cell[2] > 0}
    assert {(9, 9), (9, 6), (10, 0), (7, 3), (7, 9), (8, 6), (8, 10)} <= helping
    assert np.argsort(found.effects, axis=None)[:2].tolist() == [10 * 12 + 7, 11 * 12 + 10]

    theirs = transformers.AutoModelForCausalLM.from_pretrained(GPT2).eval()
    cells = [cell[:2] for cell in found.strongest(10)] + [(0, 0), (2, 11)]
    rows = loaded.tokenizer.encode_batch([clean] + [swapped] * (1 + len(cells)))

    def patch(layer, inputs):
        heads = inputs[0].view(len(rows), -1, 12, 64)
        for row, cell in enumerate(cells, 2):
            if cell[0] == layer:
                heads[row, :, cell[1]] = heads[0, :, cell[1]]

    for layer, block in enumerate(theirs.transformer.h):
        block.attn.c_proj.register_forward_pre_hook(lambda _, x, layer=layer: patch(layer, x))
    with torch.no_grad():
        logits = theirs(torch.tensor(rows), logits_to_keep=1).logits[:, -1].numpy()
    mary, john = loaded.tokenizer.encode(" Mary John")
    on_clean, on_swapped, *patched = logits[:, mary] - logits[:, john]
    expected = (np.array(patched) - on_swapped) / (on_clean - on_swapped)
    np.testing.assert_allclose([found.effects[cell] for cell in cells], expected, atol=1e-3)
