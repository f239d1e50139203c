"""`score`, multiple choice and the sliding window, against one row at a time and transformers."""

import json
import logging

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.decoding import scoring
from jaxformer.hub import export_hf

TEXT = "the cat sees tea. a dog likes rain. my aunt finds Oslo. "
LENGTH = 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory, random_variables):
    """A small GPT-2 in Hugging Face's format, in whose vocabulary " cat" is one token."""
    tokenizer = jf.Tokenizer.train("bpe", [TEXT * 5], vocab_size=300)
    sizes = {"max_len": LENGTH, "width": 8, "layers": 1, "heads": 2, "head_bias": False}
    model = jf.LanguageModel(jf.ModelConfig(vocab_size=tokenizer.vocab_size, **sizes))
    path = tmp_path_factory.mktemp("scoring") / "model"
    export_hf(path, model, random_variables(model), tokenizer)
    return path


@pytest.fixture(scope="module")
def loaded(folder):
    return jf.load(folder)


@pytest.fixture(scope="module")
def by_hand(loaded):
    """The summed log-probability of ids[first:], from the logits of one row."""
    run = jax.jit(lambda row: jax.nn.log_softmax(loaded.model.apply(loaded.variables, row)[0]))

    def score(ids, first):
        table = np.asarray(run(np.array([(ids + [0] * LENGTH)[:LENGTH]])))
        return sum(table[n - 1, ids[n]] for n in range(first, len(ids)))

    return score


def test_scores_equal_those_of_each_row_alone(loaded, by_hand, monkeypatch):
    monkeypatch.setattr(scoring, "HEAD_TOKENS", 16)
    encode, end = loaded.tokenizer.encode, [loaded.tokenizer.eos_id]
    assert len(encode("the cat")) == 2
    cases = {
        ("the", " cat sees"): by_hand(encode("the cat sees"), 1),
        ("the ca", "t sees"): by_hand(encode("the cat sees"), 1),
        ("the ", "cat sees"): by_hand(encode("the cat sees"), 1),
        ("", "the cat"): by_hand(end + encode("the cat"), 1),
        ("th", "e cat"): by_hand(end + encode("the cat"), 1),
        ("the cat", ""): 0,
        ("#", "#" * LENGTH): by_hand(encode("#" * (LENGTH + 1)), 1),
    }
    found = loaded.score(*zip(*cases, strict=True), batch_size=4)
    np.testing.assert_allclose(found, list(cases.values()), atol=1e-4)
    assert loaded.score([], []) == []


@pytest.mark.parametrize(
    ("prompts", "continuations", "message"),
    [
        ("the", " cat", "list of texts"),
        (["a"], ["b", "c"], "got 2 for 1"),
        (["a", "#"], ["b", "#" * 25], "Pair 2: .* 25 tokens, but the model's is 24"),
    ],
)
def test_mistakes_are_named(loaded, prompts, continuations, message):
    with pytest.raises(jf.InputError, match=message):
        loaded.score(prompts, continuations)


def test_multiple_choice_takes_the_likeliest_choice(folder, loaded, by_hand, tmp_path, cli):
    choices, encode = ["tea", "likes rain", "finds Oslo"], loaded.tokenizer.encode
    records, right = [], []
    for prompt in ("the", "the cat", "the dog", "the aunt"):
        scores = np.array([by_hand(encode(f"{prompt} {c}"), len(encode(prompt))) for c in choices])
        answer = int(scores.argmin() if prompt == "the" else scores.argmax())
        records.append({"question": prompt, "choices": choices, "answer": "ABC"[answer]})
        right.append((scores / list(map(len, choices))).argmax() == answer)
    file = tmp_path / "quiz.jsonl"
    file.write_text("\n".join(map(json.dumps, records)))
    found = json.loads(cli("evaluate", folder, f"data.test={file}", "--json").stdout)
    expected = {"accuracy": 0.75, "accuracy_norm": np.mean(right), "standard_error": 0.25}
    assert found == {"test": pytest.approx(expected | {"chance": 1 / 3, "examples": 4})}

    file.write_text("\n".join(map(json.dumps, [*records, records[0] | {"question": "#" * 30}])))
    with pytest.raises(jf.InputError, match=r"quiz\.jsonl, line 5: .*context"):
        jf.evaluate(folder, {"data.test": str(file)})


def test_a_sliding_window_scores_each_token_once(folder, loaded, by_hand, tmp_path):
    file = tmp_path / "text.txt"
    file.write_text(TEXT * 3)
    ids = loaded.tokenizer.encode(TEXT * 3)
    found = jf.evaluate(folder, {"data.test": str(file)}, stride=7)["test"]
    starts = range(7, len(ids) - 1 - (LENGTH - 7), 7)
    total = by_hand(ids[: LENGTH + 1], 1)
    total += sum(by_hand(ids[n : n + LENGTH + 1], LENGTH + 1 - 7) for n in starts)
    assert (found["tokens"], found["examples"]) == (len(ids) - 1, 1 + len(starts))
    assert found["loss"] == pytest.approx(-total / (len(ids) - 1), abs=1e-4)
    for stride, message in ((25, "would be skipped"), (0, "1 or more")):
        with pytest.raises(jf.InputError, match=message):
            jf.evaluate(folder, {"data.test": str(file)}, stride=stride)


@pytest.mark.parity
@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_scores_match_transformers(name):
    import torch
    import transformers as hf

    tokenizer, seq2seq = hf.AutoTokenizer.from_pretrained(name), "t5" in name
    theirs = (hf.AutoModelForSeq2SeqLM if seq2seq else hf.AutoModelForCausalLM).from_pretrained(
        name
    )
    pairs = [("The capital of France is", " Paris."), ("It is a wonder", "ful day in 東京")]
    if seq2seq:
        pairs = [("translate English to German: Thank you.", "Vielen Dank."), ("Yes", "Ja")]
    expected = []
    for prompt, rest in pairs:
        if seq2seq:
            inputs = tokenizer(prompt, return_tensors="pt")
            labels = tokenizer(rest, add_special_tokens=False, return_tensors="pt").input_ids
        else:
            inputs = tokenizer(prompt + rest, return_offsets_mapping=True, return_tensors="pt")
            labels = inputs.input_ids.where(
                inputs.pop("offset_mapping")[..., 1] > len(prompt), -100
            )
        with torch.no_grad():
            expected.append(float(-theirs(**inputs, labels=labels).loss * (labels >= 0).sum()))
    np.testing.assert_allclose(jf.load(name).score(*zip(*pairs, strict=True)), expected, atol=1e-3)


@pytest.mark.parity
def test_the_harness_gives_what_its_hugging_face_backend_does(
    folder, tmp_path, monkeypatch, caplog
):
    import datasets
    import lm_eval
    import yaml
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # Or it reports each load.
    prompts = ["the cat ", "my aunt finds", TEXT * 3]  # The last is longer than the context.
    records = [{"q": q, "options": ["tea", "a dog."], "gold": n % 2} for n, q in enumerate(prompts)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    files = {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path / "c")}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    stop = {"until": ["a", "\n"], "max_gen_toks": 8}
    tasks = {
        "multiple_choice": {"doc_to_choice": "options", "doc_to_target": "gold"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "q"},
        "generate_until": {"doc_to_target": "q", "generation_kwargs": stop},
    }
    for kind, own in tasks.items():
        task = {"task": kind, "output_type": kind, "doc_to_text": "q", **shared, **own}
        (tmp_path / f"{kind}.yaml").write_text(yaml.safe_dump(task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    reference = HFLM(str(folder), device="cpu")
    with caplog.at_level(logging.WARNING):
        ours, theirs = (
            lm_eval.simple_evaluate(
                model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0
            )
            for model in (jf.harness_model(folder), reference)
        )
    assert "2 of 6 prompts lost their start" in caplog.text
    for kind in tasks:
        metrics = {k: v for k, v in theirs["results"][kind].items() if isinstance(v, float)}
        assert metrics and {k: ours["results"][kind][k] for k in metrics} == pytest.approx(
            metrics, rel=1e-4
        )
        a, b = ([s["filtered_resps"] for s in found["samples"][kind]] for found in (ours, theirs))
        if kind == "generate_until":
            assert a == b and any(text for (text,) in a)
        else:
            np.testing.assert_allclose(a, b, atol=1e-3)
