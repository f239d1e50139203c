"""Masked language modelling: its masks, its runs, and BERT's own heads."""

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.config import DataConfig
from jaxformer.data import prepare
from jaxformer.errors import InputError
from jaxformer.hub import export_hf


@pytest.fixture(scope="module")
def corpus(corpus_file):
    config = DataConfig(train=str(corpus_file), valid=str(corpus_file), mask_rate=0.4)
    return prepare("masked_lm", config, 32)


def restored(batch):
    clean = batch["inputs"].copy()
    rows, slots = np.nonzero(batch["weights"])
    clean[rows, batch["places"][rows, slots]] = batch["targets"][rows, slots]
    return clean


def test_training_masks_follow_berts_recipe(corpus):
    batches = corpus.splits["train"].train_batches(batch_size=16, seed=1)
    seen, truth, tokens = [], [], 0
    for step in range(60):
        batch = batches.batch(step)
        hidden = batch["weights"] > 0
        assert (batch["places"][hidden] > 0).all()  # The start token is never hidden.
        seen += np.take_along_axis(batch["inputs"], batch["places"], 1)[hidden].tolist()
        truth += batch["targets"][hidden].tolist()
        tokens += batch["mask"][:, 1:].sum()
    seen, truth, tokenizer = np.array(seen), np.array(truth), corpus.tokenizer
    assert len(seen) / tokens == pytest.approx(0.4, abs=0.01)
    assert (seen == tokenizer.mask_id).mean() == pytest.approx(0.8, abs=0.02)
    assert (seen == truth).mean() == pytest.approx(0.1, abs=0.02)
    assert set(seen) & set(tokenizer.special_ids) == {tokenizer.mask_id}


def test_masks_are_a_function_of_the_seed_and_the_step(corpus):
    def inputs(seed, step, rows=None):
        batches = corpus.splits["train"].train_batches(batch_size=64, seed=seed)
        return batches.batch(step, rows)["inputs"]

    assert (inputs(1, 5) == inputs(1, 5)).all()
    assert (inputs(1, 5)[8:16] == inputs(1, 5, lambda size: np.arange(8, 16))).all()
    every = [set(map(bytes, inputs(*at))) for at in ((1, 5), (1, 6), (2, 5))]
    assert len(every[0] & every[1]) <= 1 and len(every[0] & every[2]) <= 1  # Rows of padding.


def test_evaluation_covers_the_text_with_fixed_masks(corpus, corpus_file):
    def rows(split, size):
        found = {}
        for batch in split.eval_batches(size):
            for row, index in enumerate(batch["index"]):
                real = batch["mask"][row]
                found[index] = (batch["inputs"][row, real].tolist(), restored(batch)[row, real])
        return [found[index] for index in sorted(found) if index >= 0]

    other = prepare("masked_lm", DataConfig(train=str(corpus_file), valid=str(corpus_file)), 32)
    first, second = rows(corpus.splits["valid"], 4), rows(other.splits["valid"], 7)
    assert [masked for masked, _ in first] == [masked for masked, _ in second]
    assert "".join(corpus.tokenizer.decode(clean) for _, clean in first) == corpus_file.read_text()


def test_a_run_is_stored_and_starts_a_classifier(tiny, tmp_path):
    settings = tiny("classification") | {"task": "masked_lm"}
    result = jf.train(settings, out=tmp_path / "mlm", progress=False)
    assert 0 <= result["valid"]["accuracy"] <= 1 and result["valid"]["loss"] > 0
    assert jf.evaluate(tmp_path / "mlm")["valid"] == pytest.approx(result["valid"])
    parent = jf.load(tmp_path / "mlm")
    assert isinstance(parent.model, jf.MaskedLM)

    changes = {"init_from": str(tmp_path / "mlm"), "train.freeze": ["encoder", "embedding"]}
    jf.train(tiny("classification", **changes), out=tmp_path / "child", progress=False)
    child = jf.load(tmp_path / "child")
    assert child.variables["params"].keys() == {"embedding", "encoder", "head"}
    encoders = (each.variables["params"]["encoder"] for each in (parent, child))
    assert jax.tree.all(jax.tree.map(np.array_equal, *encoders))


def test_a_tokenizer_without_a_mask_token_is_refused(corpus_file):
    tokenizer = jf.Tokenizer.train("char", [corpus_file.read_text()])
    with pytest.raises(InputError, match=r"no \[MASK\] or <mask>"):
        prepare("masked_lm", DataConfig(train=str(corpus_file)), 32, tokenizer=tokenizer)


@pytest.mark.parity
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_heads_import_and_export(family, tied, tmp_path):
    import torch
    import transformers

    sizes = {"vocab_size": 23, "hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=tied, **sizes)
    theirs = transformers.AutoModelForMaskedLM.from_config(config).eval()
    torch.manual_seed(0)
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path / "in")
    ids = np.random.default_rng(0).integers(3, 23, (2, 7))
    wanted = theirs(torch.tensor(ids)).logits.detach().numpy()

    assert type(jf.load(tmp_path / "in").model) is jf.Encoder
    loaded = jf.load(tmp_path / "in", ["task=masked_lm"])
    np.testing.assert_allclose(loaded.model.apply(loaded.variables, ids), wanted, atol=1e-4)
    assert export_hf(tmp_path / "out", loaded.model, loaded.variables) == type(theirs).__name__
    again = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    np.testing.assert_allclose(again(torch.tensor(ids)).logits.detach(), wanted, atol=1e-4)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_real_heads_match_transformers(name):
    import torch
    import transformers

    loaded = jf.load(name, ["task=masked_lm"])
    tokenizer = loaded.tokenizer
    ids = np.array([tokenizer.encode("The capital of France is Paris.")])
    ids[0, -3] = tokenizer.mask_id
    logits = np.asarray(jax.jit(loaded.model.apply)(loaded.variables, ids))
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(name)
    np.testing.assert_allclose(logits, theirs(torch.tensor(ids)).logits.detach(), atol=1e-3)
    assert tokenizer.decode([logits[0, -3].argmax()]).strip().lower() == "paris"
