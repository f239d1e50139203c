import dataclasses
import hashlib
import os
from pathlib import Path

import pytest

from jaxformer.config import DataConfig
from jaxformer.data import prepare
from jaxformer.data.datasets import named, novels, toys
from jaxformer.errors import InputError

PLAY = b"To be or not to be.\n" * 20


@pytest.fixture
def play(server, monkeypatch, tmp_path):
    """Serves `shakespeare` from loopback, and returns where its file belongs."""
    local = dataclasses.replace(named.DATA_SETS["shakespeare"], address=server.address)
    monkeypatch.setitem(named.DATA_SETS, "shakespeare", local)
    monkeypatch.setitem(named.CHECKSUMS, "shakespeare/input.txt", hashlib.sha256(PLAY).hexdigest())
    monkeypatch.setenv("JAXFORMER_DATA", str(tmp_path / "data"))
    return tmp_path / "data/shakespeare/input.txt"


def test_a_data_set_is_downloaded_once(server, play):
    server.files["/input.txt"] = PLAY
    for _ in range(2):
        corpus = prepare("lm", DataConfig(train="shakespeare"), 8)
    assert [split.tokens for split in corpus.splits.values()] == [360, 40]
    assert server.asked == ["/input.txt"] and play.read_bytes() == PLAY
    play.write_bytes(PLAY[:-1])
    with pytest.raises(InputError, match="does not have the checksum"):
        prepare("lm", DataConfig(train="shakespeare"), 8)


@pytest.mark.parametrize("served", [None, b"<html>Please log in</html>"])
def test_a_failed_download_says_which_file_to_put_where(served, server, play):
    server.files["/input.txt"] = served
    with pytest.raises(InputError) as error:
        prepare("lm", DataConfig(train="shakespeare"), 8)
    assert f"Fetch {server.address}/input.txt and put it at {play}" in str(error.value)
    assert not list(play.parent.iterdir())


def test_a_name_brings_its_splits_unless_one_is_picked():
    def prepared(**splits):
        return prepare("classification", DataConfig(**splits), 64)

    whole = prepared(train="toy-classification")
    assert [split.examples for split in whole.splits.values()] == [2000, 200, 200]
    assert whole.labels == ("negative", "neutral", "positive") and not whole.notes
    swapped = prepared(train="toy-classification", valid="toy-classification:test")
    assert swapped.hashes["valid"] == whole.hashes["test"]
    picked = prepared(train="toy-classification:test")
    assert list(picked.splits) == ["train", "valid"]
    assert sum(split.examples for split in picked.splits.values()) == 200


def test_naming_the_carved_split_keeps_it_out_of_training():
    configs = DataConfig(train="python-docs"), DataConfig(train="python-docs", valid="python-docs")
    implied, explicit = (prepare("lm", config, 8) for config in configs)
    assert implied.hashes == explicit.hashes


def test_the_python_docs_repeat_no_paragraph():
    paragraphs = toys.python_docs().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_the_toy_grammar_declines_its_german():
    splits = toys.toy_translation()
    german = dict(pair for rows in splits.values() for pair in rows)
    assert len(german) == sum(map(len, splits.values())) == 4000
    assert german["a dog runs ."] == "ein hund läuft ."
    for english, expected in [
        ("sees a small boy .", "sieht einen kleinen jungen ."),
        ("a big horse ", "ein großes pferd "),
        ("two young cats ", "zwei junge katzen "),
        ("the happy women ", "die glücklichen frauen "),
    ]:
        found = [target for source, target in german.items() if english in source]
        assert found and all(expected in target for target in found)


def real(name):
    path = Path(os.environ.get("JAXFORMER_DATA", "/nonexistent"), name)
    if not path.exists():
        pytest.skip(f"$JAXFORMER_DATA has no {name}")
    return str(path)


@pytest.mark.parametrize(
    ("name", "task", "sizes"),
    [
        ("multi30k", "translation", [29_000, 1014, 1000]),
        ("multi30k-tok", "translation", [29_000, 1014, 1000]),
        ("banking77", "classification", [9000, 1003, 3080]),
    ],
)
def test_real_tables(name, task, sizes):
    for files in named.DATA_SETS[name].splits.values():
        for file in files:
            real(f"{name}/{file}")
    corpus = prepare(task, DataConfig(train=name), 512)
    assert [split.examples for split in corpus.splits.values()] == sizes
    if task == "classification":
        assert [len(set(split.label_names())) for split in corpus.splits.values()] == [77] * 3


def test_real_shakespeare_is_split_as_in_nanogpt():
    real("shakespeare/input.txt")
    corpus = prepare("lm", DataConfig(train="shakespeare"), 64)
    assert [split.tokens for split in corpus.splits.values()] == [1_003_854, 111_540]
    assert corpus.tokenizer.vocab_size == 65 + 4


def test_real_awkward_files(training_split):
    news = real("awkward/newstest2009.eng"), real("awkward/newstest2009.deu")
    assert training_split("translation", news, 1024).splits["train"].examples == 2525
    reviews = training_split("classification", real("sentiment"))
    assert (reviews.splits["train"].examples, reviews.labels) == (2000, ("0", "1"))
    with pytest.raises(InputError, match=r"data\.encoding"):
        training_split("lm", real("awkward/5323-8.txt"))
    novel = training_split("lm", real("awkward/5323-8.txt"), encoding="latin-1")
    text = novel.tokenizer.decode(novel.splits["train"].ids[:20_000])
    assert "Kurfürst" in text and "\r" not in text


def test_a_novel_is_its_paragraphs_and_held_out_novels_are_whole(tmp_path):
    (tmp_path / "novel.xml").write_text(
        '<TEI xmlns="http://www.tei-c.org/ns/1.0"><teiHeader><p>Notes</p></teiHeader><text><body>'
        "<head>I</head><p>It was\n   <hi>very</hi> dark &amp; cold.</p><p/><p>The end.</p>"
        "</body></text></TEI>"
    )
    assert novels.plain_text(tmp_path / "novel.xml") == "It was very dark & cold.\nThe end.\n"
    assert sorted(file for files in novels.SPLITS.values() for file in files) == sorted(
        novels.CHECKSUMS
    )
