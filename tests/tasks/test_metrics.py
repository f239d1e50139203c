import collections
import itertools
import json
import math
import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxformer.config import MeshConfig
from jaxformer.distributed.mesh import BatchSharder, build_mesh
from jaxformer.tasks.classification import label_scores
from jaxformer.tasks.lm import bigram_loss
from jaxformer.tasks.translation import translation_scores
from jaxformer.training.prepared_run import prepare_run


@pytest.fixture(scope="module")
def sharder():
    return BatchSharder(build_mesh(MeshConfig(), jax.devices()[:1]))


def test_a_language_model_is_scored_unsmoothed_on_every_character(
    tiny, tmp_path, sharder, random_variables
):
    text = "the cat likes tea.\nmy aunt sees Oslo.\n" * 2
    (tmp_path / "valid.txt").write_text(text)
    changes = {"data.valid": str(tmp_path / "valid.txt"), "train.label_smoothing": 0.3}
    task = prepare_run(tiny(**changes)).task
    variables, ids = random_variables(task.model), task.corpus.tokenizer.encode(text)
    nats = 0.0
    for start in range(0, len(ids) - 1, 32):
        window = np.array(ids[start : start + 33])
        logits = jax.jit(task.model.apply)(variables, window[None, :-1])[0]
        nats -= log_softmax(logits, -1)[np.arange(len(window) - 1), window[1:]].sum()
    scores = task.evaluate(variables["params"], "valid", sharder)
    assert scores["tokens"] == len(text) - 1
    assert scores["loss"] == pytest.approx(nats / (len(text) - 1), rel=1e-5)
    assert scores["bits_per_character"] == pytest.approx(scores["loss"] / math.log(2))


def test_a_short_last_batch_and_an_unseen_label_count(tiny, tmp_path, sharder, random_variables):
    (tmp_path / "train.csv").write_text("text,label\n" + "yes,a\nno,b\n" * 5)
    (tmp_path / "valid.csv").write_text("text,label\n" + "yes,a\n" * 8 + "no,b\nno,c\n")
    files = {f"data.{split}": str(tmp_path / f"{split}.csv") for split in ("train", "valid")}
    changes = {"train.batch_size": 4, "model.max_len": 256, "data.tokenizer": "char"}
    task = prepare_run(tiny("classification", **files, **changes)).task
    params = random_variables(task.model)["params"]
    params["head"] = {"kernel": np.zeros((16, 2), np.float32), "bias": np.log([0.75, 0.25])}
    scores = task.evaluate(params, "valid", sharder)
    assert (scores["accuracy"], scores["examples"]) == (0.8, 10)
    assert scores["loss"] == pytest.approx(-(8 * math.log(0.75) + math.log(0.25)) / 9)
    assert scores["confusion"] == {"a": {"a": 8}, "b": {"a": 1}, "c": {"a": 1}}


def test_macro_f1_weighs_every_label_alike():
    scores = label_scores(list("aaaabbc"), list("aaabbba"))
    assert scores["accuracy"] == pytest.approx(5 / 7)
    assert scores["macro_f1"] == pytest.approx((3 / 4 + 4 / 5 + 0) / 3)


def test_the_bigram_yardstick_matches_counting_by_hand():
    rng = np.random.default_rng(0)
    train, held_out = rng.integers(5, size=40), rng.integers(6, size=30)
    pairs = collections.Counter(itertools.pairwise(train))

    def chance(a, b):
        counts = [n for (first, _), n in pairs.items() if first == a]
        unigram, kinds = (list(train).count(b) + 1) / 46, max(len(counts), 1)
        return (pairs[a, b] + kinds * unigram) / (sum(counts) + kinds)

    assert sum(chance(0, b) for b in range(6)) == pytest.approx(1)
    expected = -np.mean(np.log(list(map(chance, held_out[:-1], held_out[1:]))))
    assert bigram_loss(train, held_out, 6) == pytest.approx(expected)


def test_bleu_and_chrf_equal_the_command_line_of_sacrebleu(tmp_path):
    outputs = ["Ein Hund läuft über die Wiese.", "Zwei Männer, die lachen!", ""]
    references = ["Ein Hund rennt über die Wiese.", "Zwei Männer, die laut lachen!", "Hallo."]
    (tmp_path / "references").write_text("\n".join(references) + "\n", encoding="utf-8")
    command = [sys.executable, "-m", "sacrebleu", tmp_path / "references", "-m", "bleu", "chrf"]
    printed = subprocess.check_output(
        [*command, "-w", "4"], input=("\n".join(outputs) + "\n").encode()
    )
    scores = translation_scores(outputs, references)
    for name, expected in zip(("bleu", "chrf"), json.loads(printed), strict=True):
        assert scores[name] == pytest.approx(expected["score"], abs=1e-4)
        assert scores[f"{name}_signature"] == expected["signature"]
