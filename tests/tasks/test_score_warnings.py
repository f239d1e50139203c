"""A score is never missing, or meaningless for the language, without a warning."""

import re

import pytest
import sacrebleu

import jaxformer as jf
from jaxformer.tasks.translation import bleu_warning
from jaxformer.training.prepared_run import prepare_run


@pytest.mark.parametrize(
    ("reference", "advice"),
    [
        ("红色的小猫看见了小狗。", "zh"),
        ("あかいねこがいぬをみました。", "char"),
        ("แมวสีแดงเห็นสุนัข", "char"),
    ],
)
def test_the_advice_for_a_script_without_spaces_works(reference, advice):
    def perfect(tokenize):
        return sacrebleu.corpus_bleu([reference], [[reference]], tokenize=tokenize).score

    assert re.search(r"bleu_tokenize=(\w+)", bleu_warning([reference], "13a"))[1] == advice
    assert (perfect("13a"), perfect(advice)) == (0, pytest.approx(100))
    assert bleu_warning([reference], advice) is None


@pytest.mark.parametrize(
    "reference",
    ["the red cat sees 猫", "红色 的 小猫 看见 了 小狗 。", "빨간 고양이가 그 개를 본다"],
)
def test_text_with_spaces_needs_no_warning(reference):
    assert bleu_warning([reference], "13a") is None


def test_a_run_warns_before_it_trains(tiny, tmp_path):
    (tmp_path / "a.tsv").write_text("cat\tKatze\ndog\tHund\ncow\tKuh\n")
    run = prepare_run(tiny("translation", **{"data.train": str(tmp_path / "a.tsv")}))
    assert any("BLEU is 0 even for a perfect" in note for note in run.task.corpus.notes)


def test_a_split_with_only_new_labels_has_no_loss(tiny, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\ngood,1\nbad,0\n")
    run = prepare_run(tiny("classification", **{"data.test": str(tmp_path / "a.csv")}))
    assert any(note.startswith("test: no label is one") for note in run.task.corpus.notes)


def test_a_score_that_is_not_finite_is_explained(
    tiny, tmp_path, random_variables, corpus_file, caplog
):
    run = prepare_run(tiny())
    variables = random_variables(run.task.model)
    variables["params"]["head"]["kernel"] *= 1e38
    jf.save(tmp_path / "m", run.task.model, variables, run.task.corpus.tokenizer)
    assert jf.evaluate(tmp_path / "m", {"data.test": corpus_file})["test"]["loss"] is None
    assert "test: loss" in caplog.text and "not finite" in caplog.text
