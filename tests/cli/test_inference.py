"""The generate, translate and classify commands."""

import json
import os
import pty
import select
import subprocess
import sys

import pytest

import jaxformer as jf
from jaxformer.cli import lines
from jaxformer.decoding import Decoder, Hypothesis

CONFIG = jf.ModelConfig(vocab_size=24, max_len=16, width=16, heads=2, layers=2)


@pytest.fixture(scope="module")
def saved(random_variables, tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for task, model, labels in [
        ("lm", jf.LanguageModel(CONFIG), None),
        ("translation", jf.Seq2Seq(CONFIG), None),
        ("classification", jf.Classifier(CONFIG, 3), ["x\nx", "y\ny", "z\nz"]),
    ]:
        tokenizer = jf.Tokenizer.train("char", ["a dog, the cat\u2028é"], task=task)
        jf.save(root / task, model, random_variables(model), tokenizer, labels=labels)
    return root


@pytest.fixture
def echo(monkeypatch):
    def search(self, prompts, *, n_best, **options):
        return [[Hypothesis(ids, -1.0 - i, True) for i in range(n_best)] for ids in prompts]

    monkeypatch.setattr(Decoder, "search", search)


def test_generate_prints_the_continuation(cli, saved):
    (text,) = jf.load(saved / "lm").generate(["a dog"], seed=4, min_new_tokens=30)
    command = "generate", saved / "lm", "--prompt", "a dog", "--seed", 4, "--min-new-tokens", 30
    assert cli(*command).stdout == text + "\n" and len(text) >= 30
    assert json.loads(cli(*command, "--json").stdout) == {"prompt": "a dog", "text": text}


def test_translate_prints_what_the_library_gives(cli, saved):
    expected = jf.load(saved / "translation").translate(["a dog", "", "cat"], beam_size=2)
    result = cli("translate", saved / "translation", "--beam-size", 2, input="a dog\n\ncat")
    assert result.stdout.splitlines() == [text.replace("\u2028", " ") for text in expected]


def test_one_line_out_for_each_line_in(cli, saved, echo, monkeypatch):
    monkeypatch.setattr(lines, "GATHERED", 2)
    text = "\ufeffa\u2028dog\r\n\r\n" + "cat " * 99 + "\r\n \r\nthe"
    result = cli("translate", saved / "translation", input=text.encode())
    assert result.stdout == "a dog\n\ncat cat cat cat\n\nthe\n"
    assert "first 16 tokens were read of line 3" in result.stderr


def test_n_best_as_json_lines(cli, saved, echo):
    options = "--n-best", 2, "--json", "--prefix", "a "
    result = cli("translate", saved / "translation", *options, input="c\u2028t\n\n")
    first, blank = map(json.loads, result.stdout.splitlines())
    assert (first["source"], first["translation"]) == ("c\u2028t", "a c\u2028t")
    assert [h["score"] for h in first["hypotheses"]] == [-1, -2]
    assert blank["translation"] == ""


def test_another_encoding_must_be_named(cli, saved, echo):
    command, text = ("translate", saved / "translation"), "cat\ncaté\n".encode("latin-1")
    refused = cli(*command, input=text)
    assert (refused.exit_code, refused.stdout) == (2, "cat\n")
    assert "line 2" in refused.stderr and "--encoding latin-1" in refused.stderr
    assert cli(*command, "--encoding", "latin-1", input=text).stdout == "cat\ncaté\n"


def test_classify(cli, saved):
    folder, text = saved / "classification", "a dog\n\nthe cat\n"
    first, last = jf.load(folder).classify(["a dog", "the cat"])
    labels = cli("classify", folder, input=text).stdout.splitlines()
    assert labels == [first.replace("\n", " "), "", last.replace("\n", " ")]
    rows = list(map(json.loads, cli("classify", folder, "--json", input=text).stdout.splitlines()))
    assert [row["label"] for row in rows] == [first, None, last]
    assert sum(rows[0]["probabilities"].values()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("command", "task", "options", "message"),
    [
        ("generate", "lm", ["--prompt", ""], "empty"),
        ("generate", "lm", ["--prompt", "a" * 17], "context is 16"),
        ("generate", "lm", ["--prompt", "a", "--top-p", 2], "top_p"),
        ("generate", "lm", ["--prompt", "a", "--chat"], "no chat template"),
        ("generate", "classification", ["--prompt", "a"], "classifier"),
        ("translate", "lm", [], "language model"),
        ("translate", "translation", ["--n-best", 2], "--json"),
        ("classify", "translation", [], "encoder-decoder"),
    ],
)
def test_mistakes_exit_2(cli, saved, command, task, options, message):
    result = cli(command, saved / task, *options, input="")
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


@pytest.mark.slow
def test_a_terminal_is_answered_before_its_input_ends(saved):
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "jaxformer", "classify", saved / "classification"]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as process:
        try:
            os.write(keyboard, b"a dog\n")
            assert select.select([process.stdout], [], [], 300)[0]
            assert process.stdout.readline() in (b"x x\n", b"y y\n", b"z z\n")
        finally:
            os.write(keyboard, b"\x04")
    assert process.returncode == 0


@pytest.mark.pretrained
def test_real_models_work_as_they_stand(shell):
    optimised = {"XLA_FLAGS": ""}
    prefix = "--prefix", "translate English to German: "
    done = shell(
        "translate", "google-t5/t5-small", *prefix, input="The house is wonderful.\n", env=optimised
    )
    assert done.stdout == "Das Haus ist wunderbar.\n", done.stderr
    options = "--prompt", "Monday, Tuesday, Wednesday,", "--temperature", 0, "--max-new-tokens", 3
    done = shell("generate", "openai-community/gpt2", *options, env=optimised)
    assert done.stdout == " Thursday, Friday\n", done.stderr
