import collections

import numpy as np
import pytest

from jaxformer.config import DataConfig
from jaxformer.data import Tokenizer, prepare
from jaxformer.errors import InputError


@pytest.fixture
def pairs(write):
    def pairs(sources, targets):
        return write("a.en", "\n".join(sources) + "\n"), write("a.de", "\n".join(targets) + "\n")

    return pairs


@pytest.fixture
def varied(pairs, training_split):
    """500 numbered pairs whose lengths have a long tail."""
    lengths = np.random.default_rng(0).lognormal(2.5, 0.6, 500).astype(int)
    files = pairs(*([f"{i}{c * n}" for i, n in enumerate(lengths)] for c in "xy"))
    return training_split("translation", files)


def sources_in(corpus, batch):
    return [corpus.tokenizer.decode(row) for row in batch["source"][batch["weights"].any(1)]]


@pytest.mark.parametrize("batch_tokens", [None, 300])
def test_each_epoch_has_every_example_once_in_a_few_shapes(varied, batch_tokens):
    split = varied.splits["train"]
    batches = split.train_batches(batch_size=16, batch_tokens=batch_tokens, seed=3, multiple=4)
    steps = batches.steps_per_epoch
    epochs = [[batches.batch(e * steps + i) for i in range(steps)] for e in range(2)]
    orders = [[s for batch in epoch for s in sources_in(varied, batch)] for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == sorted(split.sources())
    assert orders[0] != orders[1]
    assert 2 <= len(batches.shapes) <= 6
    for batch in epochs[0]:
        assert {k: (v.shape, v.dtype) for k, v in batch.items()} in batches.shapes
        rows, length = batch["targets"].shape
        assert rows == 16 if batch_tokens is None else rows % 4 == 0
        assert batch_tokens is None or abs(rows * length - 300) < 4 * length
    assert split.tokens / sum(b["source"].size + b["targets"].size for b in epochs[0]) > 0.6


def test_a_batch_depends_on_the_seed_and_step_but_not_the_devices(varied):
    def at(step, **options):
        batches = varied.splits["train"].train_batches(batch_size=8, batch_tokens=300, **options)
        return sources_in(varied, batches.batch(step))

    assert at(1000, seed=0) == at(1000, seed=0, multiple=7)
    assert at(1000, seed=0) != at(1000, seed=1)


@pytest.mark.parametrize("task", ["lm", "classification", "translation"])
def test_four_hosts_read_each_of_sixteen_rows_once(task):
    name = "python-docs" if task == "lm" else f"toy-{task}"
    split = prepare(task, DataConfig(train=name), 64, splits=["valid"]).splits["valid"]
    batches = split.train_batches(batch_size=16, seed=0)
    hosts = [lambda n, h=h: np.arange(n).reshape(4, -1)[h] for h in range(4)]
    for get in (lambda r: batches.batch(5, r), lambda r: list(split.eval_batches(16, r))[-1]):
        for key, whole in get(None).items():
            np.testing.assert_array_equal(np.concatenate([get(r)[key] for r in hosts]), whole)


def test_evaluation_numbers_every_example_once(varied):
    split = varied.splits["train"]
    batches, sources = list(split.eval_batches(32)), split.sources()
    assert len({batch["targets"].shape + batch["source"].shape for batch in batches}) <= 3
    index = np.concatenate([batch["index"] for batch in batches])
    assert sorted(index[index >= 0]) == list(range(500))
    for batch in batches:
        assert sources_in(varied, batch) == [sources[i] for i in batch["index"] if i >= 0]


def test_weights_come_from_lengths_when_padding_is_the_end_token(pairs):
    backend = Tokenizer.train("char", ["abc: "]).backend  # Its template adds no end token.
    tokenizer = Tokenizer.from_backend(backend, pad_id=2, eos_id=2)
    config = DataConfig(valid=pairs(["b", "b"], ["a", "abc"]), prefix="c: ")
    split = prepare("translation", config, 8, tokenizer=tokenizer, splits=["valid"]).splits["valid"]
    (batch,) = split.eval_batches(2)
    assert tokenizer.pieces(batch["targets"][0]) == ["a", "</s>", "</s>", "</s>"]
    assert batch["weights"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert tokenizer.pieces(batch["inputs"][1]) == ["<s>", "a", "b", "c"]
    assert (tokenizer.decode(batch["source"][0]), split.sources()) == ("c: b", ["b", "b"])


def test_long_pairs_are_skipped_in_training_and_cut_in_evaluation(pairs):
    files = pairs(["ab", "", "abababab", "ba"], ["ba", "", "b", "babababa"])
    corpus = prepare("translation", DataConfig(train=files, valid=files), 5)
    assert corpus.splits["train"].sources() == ["ab"]
    assert corpus.splits["valid"].references() == ["ba", "b", "babababa"]
    (batch,) = corpus.splits["valid"].eval_batches(4)
    row = batch["index"].tolist().index(2)
    assert corpus.tokenizer.pieces(batch["targets"][row]) == ["b", "a", "b", "a", "</s>"]
    assert "train: skipped 2 pairs longer than 5 tokens (a.en lines 3, 4)" in corpus.notes[0]
    assert "valid: cut 2 pairs" in corpus.notes[1]
    assert "overlap is complete" in corpus.notes[2]
    with pytest.raises(InputError, match="Every training pair is longer than 2"):
        prepare("translation", DataConfig(train=files, valid=files), 2)


def test_parallel_files_stay_aligned(pairs, training_split):
    files = pairs(["a\x85b", "c\td", "", "e", "", ""], ["1", "2", "3", "4"])
    corpus = training_split("translation", files)
    assert corpus.splits["train"].sources() == ["a\x85b", "c\td", "e"]
    assert corpus.splits["train"].references() == ["1", "2", "4"]
    assert corpus.notes == ["train: skipped 1 row with no source (a.en line 3)."]
    with pytest.raises(InputError, match=r"a\.en has 3 lines but .*a\.de has 2"):
        training_split("translation", pairs("abc", "12"))


def test_a_carved_split_is_stratified(write):
    sizes = {"a": 100, "b": 20, "c": 2, "d": 1}
    rows = [f"text {label}{i},{label}\n" for label, n in sizes.items() for i in range(n)]
    corpus = prepare("classification", DataConfig(train=write("a.csv", "".join(rows))), 16)
    train, valid = corpus.splits.values()
    assert collections.Counter(valid.label_names()) == {"a": 10, "b": 2, "c": 1}
    assert len({*train.texts(), *valid.texts()}) == train.examples + valid.examples == 123
    assert corpus.labels == ("a", "b", "c", "d")
    assert corpus.notes == ["train: found 2 labels with one training example ('c', 'd')."]


def test_a_carved_split_of_pairs_is_capped(pairs):
    files = pairs(*[[str(i) for i in range(7000)]] * 2)
    corpus = prepare("translation", DataConfig(train=files, valid_fraction=0.5), 8)
    assert [split.examples for split in corpus.splits.values()] == [4000, 3000]
    assert "held out 3,000 pairs" in corpus.notes[0]


def test_unseen_labels_cut_texts_and_overlap(write):
    train = write("a.csv", "text,label\nab,no\nba,yes\naa,no\nbb,yes\n")
    valid = write("b.csv", "text,label\nba,yes\nb,maybe\nabababab,no\n")
    corpus = prepare("classification", DataConfig(train=train, valid=valid), 4)
    (batch,) = corpus.splits["valid"].eval_batches(4)
    order = np.argsort(batch["index"])
    assert batch["labels"][order][1:].tolist() == [1, -1, 0]
    assert batch["weights"][order].tolist() == [0, 1, 1, 1]
    assert batch["mask"][order][1:].sum(1).tolist() == [3, 2, 4]
    assert corpus.notes == [
        "valid: cut 1 text longer than 4 tokens (b.csv line 4). The longest has 9.",
        "valid: 1 row with a label not seen in training ('maybe') will count as wrong "
        "(b.csv line 3).",
        "valid: overlap with the training split in 1 of 3 texts (b.csv line 2).",
    ]
