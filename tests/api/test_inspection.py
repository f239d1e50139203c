"""`jaxformer.inspect`: its numbers, its figures, and what it refuses."""

import functools
import io
import json

import jax
import numpy as np
import pytest
from rich.console import Console

import jaxformer as jf
from jaxformer.api.inspection import inspect
from jaxformer.api.loaded import LoadedModel
from jaxformer.config import DataConfig, RunConfig
from jaxformer.nn import MultiHeadAttention
from jaxformer.reports.inspection_text import summary
from jaxformer.reports.style import png_bytes

TEXT = "a cat sat"
CONFIG = jf.ModelConfig(vocab_size=259, max_len=16, width=8, layers=2, heads=2)
BYTES = jf.Tokenizer.train("byte", [])
IDS = np.array([BYTES.encode(TEXT)])


@pytest.fixture(scope="module")
def load(random_variables):
    return lambda model, **more: LoadedModel(model, random_variables(model), BYTES, **more)


def printed(found):
    console = Console(file=io.StringIO(), width=120)
    console.print(summary(found))
    return console.file.getvalue()


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"tie_embeddings": True}, "times its first length"),
        ({"norm_placement": "post"}, "post-norm"),
        ({"residual": False, "ffn": "none"}, "no residual connections"),
    ],
)
def test_the_numbers_are_the_models_own(changes, note, load):
    loaded = load(jf.LanguageModel(CONFIG.replace(**changes)))
    found = inspect(loaded, TEXT, token=3, layer=-1, head=1)
    run = jax.jit(functools.partial(jf.trace, loaded.model))
    logits, seen = jax.device_get(run(loaded.variables, IDS))
    length = {name: np.linalg.norm(x[0, 3]) for name, x in seen.items() if x.ndim == 3}

    data = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    stream = data["streams"]["decoder"]
    assert stream["tokens"] == list(TEXT)
    parts = ["attention"] if changes.get("ffn") else ["attention", "ffn"]
    updates = {part: length[f"decoder.1.{part}.update"] for part in parts}
    entering = length["decoder.1.input"]
    assert stream["blocks"][1] == {
        "layer": 1,
        "stream": pytest.approx(entering, 1e-5),
        "updates": pytest.approx(updates, 1e-5),
        "shares": pytest.approx({part: x / entering for part, x in updates.items()}, 1e-5),
    }
    growth = length["decoder.1.output"] / length["decoder.0.input"]
    assert stream["growth"] == pytest.approx(growth, 1e-5)
    weights = seen["decoder.1.attention.weights"][0, 1]
    np.testing.assert_allclose(data["chosen_head"]["weights"], weights, atol=1e-6)

    assert [row["layer"] for row in data["lens"]] == [None, 0, 1]
    odds = np.exp(logits[0, 3])
    best = data["lens"][-1]["predictions"][0]
    assert best["id"] == odds.argmax()
    assert best["probability"] == pytest.approx(odds.max() / odds.sum(), 1e-4)
    assert note in printed(found)


def test_a_classifier_predicts_labels_and_a_bare_encoder_nothing(load):
    loaded = load(jf.Classifier(CONFIG.replace(pooler=True), 2), labels=["no", "$\\yes$"])
    found = inspect(loaded, TEXT)
    last = {p["text"]: p["probability"] for p in found.lens_at()[-1]["predictions"]}
    assert last == pytest.approx(loaded.classify([TEXT], probabilities=True)[0], abs=1e-5)
    assert png_bytes(found.lens_figure(), dpi=30).startswith(b"\x89PNG")

    found = inspect(load(jf.Encoder(CONFIG)), TEXT)
    assert found.to_dict()["lens"] is None
    assert "predicts nothing" in found.html()
    assert "predicts" not in printed(found)
    with pytest.raises(jf.InputError, match="no head"):
        found.lens_figure()


def test_a_translator_reads_its_prefix_and_its_own_translation(random_variables):
    tokenizer = jf.Tokenizer.train("char", [TEXT + ":"], task="translation")
    model = jf.Seq2Seq(CONFIG.replace(vocab_size=tokenizer.vocab_size, decoder_layers=1))
    run = RunConfig(task="translation", model=model.config, data=DataConfig(prefix="a:"))
    loaded = LoadedModel(model, random_variables(model), tokenizer, config=run)

    found = inspect(loaded, TEXT, target="cats")
    cross = found.attention["decoder.cross_attention"]
    assert (cross.queries, cross.keys) == (["<s>", *"cats"], [*"a:", *TEXT, "</s>"])
    assert cross.weights.shape == (1, 2, 5, 12)
    assert found.attention["encoder.attention"].weights.shape == (2, 2, 12, 12)
    assert found.attention_figure().axes[0].get_xlabel() == "Source"
    assert list(found.stream_at()["blocks"][0]["updates"]) == [
        "attention",
        "cross_attention",
        "ffn",
    ]
    assert "Target: cats" in printed(found)

    own = inspect(loaded, TEXT).tokens
    assert own == ["<s>", *loaded.translate([TEXT])[0]][:16]
    with pytest.raises(jf.InputError, match="no layer 1"):
        inspect(loaded, TEXT, layer=1)
    with pytest.raises(jf.InputError, match="target has 21 tokens"):
        inspect(loaded, TEXT, target="a" * 20)


def test_a_head_without_queries_is_uniform_within_its_window(load):
    loaded = load(jf.LanguageModel(CONFIG.replace(window=2)))
    query = loaded.variables["params"]["decoder"]["blocks"]["attention"]["query"]
    query.update({name: np.zeros(value.shape, np.float32) for name, value in query.items()})
    found = inspect(loaded, TEXT)
    heads = found.attention["decoder.attention"]
    np.testing.assert_allclose(heads.entropy, 1, atol=1e-6)
    assert [flag["flag"] for flag in heads.flags] == ["uniform"] * 4
    assert "Of 4 heads, 4 uniform" in printed(found)
    assert len(found.entropy_figure().axes[0].patches) == 4


def test_an_attention_without_weights_still_has_a_stream(load):
    class Silent(MultiHeadAttention):
        def attend(self, *arguments):
            return super().attend(*arguments)[0], None

    jf.register("attention", "inspected_silent", Silent)
    found = inspect(load(jf.LanguageModel(CONFIG.replace(attention="inspected_silent"))), TEXT)
    assert found.to_dict()["chosen_head"] is None
    assert "gives no weights" in found.html()
    assert "The stream ends at" in printed(found)
    with pytest.raises(jf.InputError, match="gives no weights"):
        found.attention_figure()


def test_figures_show_the_numbers_and_text_as_it_is(load):
    tokenizer = jf.Tokenizer.train("byte", [])
    tokenizer.backend.add_tokens(["$\\x$"])
    loaded = load(jf.LanguageModel(CONFIG.replace(vocab_size=260)))
    loaded.tokenizer = tokenizer
    found = inspect(loaded, "ệ \n\x1b$\\x$")
    labels = ["ệ(1/3)", "ệ(2/3)", "ệ(3/3)", "␣", "↵", "\\x1b", "$\\x$"]

    axes = found.attention_figure(1, 0).axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == labels
    weights = found.attention["decoder.attention"].weights
    np.testing.assert_array_equal(axes.images[0].get_array(), weights[1, 0])
    overview = found.overview_figure()
    np.testing.assert_array_equal(overview.axes[0].images[0].get_array()[8:15, :7], weights[1, 0])
    stream = found.stream_figure()
    heights = [bar.get_height() for bar in stream.axes[0].containers[0]]
    np.testing.assert_allclose(heights, found.streams["decoder"].lengths[:2, -1])
    for figure in (axes.figure, overview, stream, found.lens_figure(), found.entropy_figure()):
        assert png_bytes(figure, dpi=30).startswith(b"\x89PNG")
    assert "\x1b" not in printed(inspect(loaded, "abcdef\x1b"))


@pytest.mark.parametrize(
    ("changes", "text", "options", "message"),
    [
        ({}, " \n", {}, "text is empty"),
        ({}, [TEXT], {}, "one string"),
        ({}, TEXT, {"layer": 2}, "no layer 2. Choose from 0 to 1"),
        ({}, TEXT, {"head": -3}, "no head -3"),
        ({}, TEXT, {"token": 9}, "no token 9. Choose from 0 to 8"),
        ({}, TEXT, {"target": "x"}, "Only an encoder-decoder"),
        ({}, "a" * 17, {}, "17 tokens, but the limit for this model is 16"),
        ({"position": "rope"}, "a" * 513, {}, "limit for this model is 512"),
        ({"position": "rope", "layers": 500}, "a" * 317, {}, "limit for this model is 316"),
        ({"vocab_size": 20}, TEXT, {}, "only 20 tokens"),
    ],
)
def test_bad_input_is_refused_before_any_weight_is_read(changes, text, options, message):
    loaded = LoadedModel(jf.LanguageModel(CONFIG.replace(**changes)), None, BYTES)
    with pytest.raises(jf.InputError, match=message):
        inspect(loaded, text, **options)


def test_a_diverged_model_is_told_where(load):
    loaded = load(jf.LanguageModel(CONFIG.replace(window=2)))
    down = loaded.variables["params"]["decoder"]["blocks"]["ffn"]["down"]
    down["bias"] = np.float32([[0] * 8, [np.nan] * 8])
    with pytest.raises(jf.InputError, match="NaN or infinite in the decoder's layer 1"):
        inspect(loaded, TEXT)
