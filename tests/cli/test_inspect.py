"""`jaxformer inspect`."""

import json

import pytest

import jaxformer as jf


@pytest.fixture(scope="module")
def saved(tmp_path_factory, random_variables):
    folder = tmp_path_factory.mktemp("inspect") / "model"
    model = jf.LanguageModel(jf.ModelConfig(vocab_size=259, max_len=16, width=8, layers=2, heads=2))
    jf.save(folder, model, random_variables(model), jf.Tokenizer.train("byte", []))
    return folder


def test_a_page_and_a_summary(cli, saved, tmp_path):
    out = tmp_path / "new" / "page.html"
    result = cli("inspect", saved, "--text", "[b]Việt", "--token", 0, "--out", out)
    assert result.exit_code == 0
    assert 'Token 0, "["' in result.stdout and "Of 4 heads" in result.stdout
    assert str(out) in result.stderr
    assert out.read_text(encoding="utf-8").startswith("<!doctype html>")


def test_json_alone(cli, saved):
    result = cli("inspect", saved, "--text", "[b]Việt", "--layer", -1, "--head", 1, "--json")
    found = json.loads(result.stdout)
    assert list(found) == ["name", "family", "streams", "lens", "attention", "chosen_head"]
    assert found["streams"]["decoder"]["token"] == 8
    assert (found["chosen_head"]["layer"], found["chosen_head"]["head"]) == (1, 1)


@pytest.mark.parametrize(
    ("text", "more", "name", "message"),
    [
        ("", [], "page.html", "empty"),
        ("abc", ["--layer", 2], "page.html", "from 0 to 1"),
        ("abc", ["--head", 9], "page.html", "no head 9"),
        ("a" * 17, [], "page.html", "limit for this model is 16"),
        ("abc", [], "notes.txt", "--out must be an HTML file"),
    ],
)
def test_a_mistake_exits_2_and_keeps_the_old_file(cli, saved, tmp_path, text, more, name, message):
    out = tmp_path / name
    out.write_text("old")
    result = cli("inspect", saved, "--text", text, *more, "--out", out)
    assert (result.exit_code, out.read_text()) == (2, "old")
    assert message in result.stderr
