import shutil

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.hub import export_hf

FROZEN = {"optimizer.learning_rate": 1e-12, "train.steps": 1}
CONFIG = jf.ModelConfig(vocab_size=264, width=8, heads=2, layers=1, max_len=128, ffn="gelu_tanh")


@pytest.fixture
def parent(tmp_path, random_variables):
    def make(model, store=jf.save, task="lm", **labels):
        variables = random_variables(model)
        store(
            tmp_path / "parent",
            model,
            variables,
            jf.Tokenizer.train("byte", [], task=task),
            **labels,
        )
        return {"init_from": str(tmp_path / "parent"), "data.max_len": 64}, variables["params"]

    return make


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


def test_a_hugging_face_model_brings_its_architecture_weights_and_tokenizer(tiny, parent, tmp_path):
    model = jf.LanguageModel(CONFIG.replace(head_bias=False, tie_embeddings=True))
    source, params = parent(model, export_hf, labels=None)
    jf.train(tiny(**source, **FROZEN, **{"model.dropout": 0.25}), out=tmp_path / "run")
    tuned = jf.load(tmp_path / "run")
    assert (tuned.model.config.width, tuned.model.config.dropout) == (8, 0.25)
    assert tuned.tokenizer.encode("é") == jf.load(source["init_from"]).tokenizer.encode("é")
    assert_close(tuned.variables["params"], params)


@pytest.mark.parametrize(
    ("model", "stack"),
    [
        (jf.Encoder(CONFIG), "encoder"),
        (jf.Classifier(CONFIG, 9), "encoder"),
        (jf.LanguageModel(CONFIG), "decoder"),
        (jf.Seq2Seq(CONFIG), "encoder"),
    ],
    ids=["encoder", "classifier", "language model", "translator"],
)
def test_any_family_becomes_a_classifier_with_a_new_head(model, stack, tiny, parent, tmp_path):
    source, params = parent(model)
    jf.train(tiny("classification", **source, **FROZEN), out=tmp_path / "run")
    tuned = jf.load(tmp_path / "run")
    assert_close(tuned.variables["params"]["encoder"], params[stack])
    assert tuned.variables["params"]["head"]["kernel"].shape == (8, len(tuned.labels))
    assert tuned.classify(["hello"])[0] in tuned.labels


def test_what_does_not_suit_is_refused(tiny, parent, tmp_path):
    source, _ = parent(jf.LanguageModel(CONFIG))
    with pytest.raises(jf.InputError, match="cannot be fine-tuned for translation"):
        jf.train(tiny("translation", **source), out=tmp_path / "run")
    with pytest.raises(jf.InputError, match="do not fit this model"):
        jf.train(tiny(**source, **{"model.layers": 2}), out=tmp_path / "run")


@pytest.mark.slow
def test_a_fine_tuned_run_inherits_lowercasing_and_outlives_its_parent(tiny, tmp_path):
    jf.train(tiny(**{"data.lowercase": True}), out=tmp_path / "parent")
    settings = tiny(init_from=str(tmp_path / "parent"))
    jf.train(settings, out=tmp_path / "child")
    assert jf.load(tmp_path / "child").config.data.lowercase
    shutil.rmtree(tmp_path / "parent")
    assert jf.train(settings, ["train.steps=9"], out=tmp_path / "child")["step"] == 9


def test_unsetting_init_from_keeps_the_model(tiny):
    assert tiny(init_from="none")["model"] == tiny()["model"]
