"""The inspection page, in headless Chromium."""

import contextlib
import shutil

import numpy as np
import pytest

import jaxformer as jf
from jaxformer.api.inspection import inspect
from jaxformer.api.loaded import LoadedModel

HOSTILE = [
    "</script>",
    "<!--<script>",
    "<img src=x onerror=alert(1)>",
    "$x$",
    "🎉",
    "Việt",
    "{{7}}",
]
CONFIG = jf.ModelConfig(vocab_size=266, width=8, layers=2, heads=2)


@pytest.fixture(scope="module")
def load(random_variables):
    tokenizer = jf.Tokenizer.train("byte", [])
    tokenizer.backend.add_tokens(HOSTILE)
    return lambda model, **more: LoadedModel(model, random_variables(model), tokenizer, **more)


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    """Opens a page offline, and fails if it raises, alerts or asks for anything."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

    @contextlib.contextmanager
    def open_page(html, width=1280):
        path = tmp_path_factory.mktemp("page") / "inspect.html"
        path.write_bytes(html.encode())
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
        events = []
        page.on("request", lambda request: events.append(request.url))
        for name in ("pageerror", "console", "dialog"):
            page.on(name, lambda event: events.append(str(event)))
        page.goto(path.as_uri())
        page.frames[-1].wait_for_selector("body[data-ready]")
        yield page
        page.close()
        assert events == [path.as_uri()]

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        yield open_page
        browser.close()


def hover(page, weights, query, key):
    """The tooltip over one cell, which must state that weight."""
    box = page.locator("#plot").bounding_box()
    x, y = (key + 0.5) / weights.shape[1], (query + 0.5) / weights.shape[0]
    page.hover("#plot", position={"x": x * box["width"], "y": y * box["height"]})
    stated = page.inner_text("#tip b").removeprefix("under ")
    assert float(stated) == pytest.approx(weights[query, key], abs=1e-4)
    return page.inner_text("#tip")


def test_users_text_cannot_end_the_script(load):
    page = inspect(load(jf.LanguageModel(CONFIG)), "".join(HOSTILE), name="</title>").html()
    assert (page.count("<script"), page.count("</script>"), page.count("</title>")) == (2, 2, 1)
    assert "<img" not in page and "://" not in page


@pytest.mark.browser
def test_hostile_tokens_hover_and_choices(load, visit):
    found = inspect(load(jf.LanguageModel(CONFIG)), "".join(HOSTILE), name=HOSTILE[2], head=1)
    weights = found.attention["decoder.attention"].weights
    with visit(found.html()) as page:
        assert page.inner_text("h1") == HOSTILE[2]
        for labels in ("#decoder-tokens button", "#keys span", "#queries span"):
            assert page.locator(labels).all_text_contents() == HOSTILE
        assert hover(page, weights[0, 1], 5, 0).startswith("“Việt” (5) reads “</script>” (0): 0.")
        assert hover(page, weights[0, 1], 2, 4).endswith("“🎉” (4): 0")

        page.locator("#overview button").nth(2).click()
        assert page.inner_text("#head-title") == "Layer 1, head 0"
        hover(page, weights[1, 0], 6, 3)
        pixels = page.evaluate("[...weights.getContext('2d').getImageData(0, 0, 7, 7).data]")
        red = np.reshape(pixels, (7, 7, 4))[..., 0]
        np.testing.assert_allclose(
            red, np.interp(weights[1, 0] ** 0.5, [0, 0.5, 1], [255, 75, 8]), atol=4
        )
        page.keyboard.press("ArrowRight")
        assert page.inner_text("#head-title") == "Layer 1, head 1"

        page.locator("#decoder-tokens button").nth(3).click()
        assert "Token 3, “$x$”" in page.inner_text("#decoder-growth")
        block = found.stream_at(3)["blocks"][1]
        cells = page.locator("#decoder-stream tbody tr").nth(1).locator("td")
        assert float(cells.first.inner_text()) == pytest.approx(block["stream"], rel=0.01)
        share = float(cells.last.locator("small").inner_text().rstrip("%"))
        assert share == pytest.approx(100 * block["shares"]["ffn"], abs=0.6)
        shown = page.locator("#lens tbody tr").last.locator("small").first.inner_text()
        best = found.lens_at(3)[-1]["predictions"][0]["probability"]
        assert float(shown.rstrip("%")) == pytest.approx(100 * best, abs=0.6)

        page.click("#lens-details summary")
        page.wait_for_selector("#lens-all td")
        assert page.locator("#lens-all thead th").all_text_contents() == ["After", *HOSTILE]
        entropy = found.attention["decoder.attention"].entropy.ravel()
        shown = list(map(float, page.locator("#entropy td").all_text_contents()))
        np.testing.assert_allclose(shown, entropy, atol=0.006)


@pytest.mark.browser
def test_a_translator_on_a_phone(load, visit):
    loaded = load(jf.Seq2Seq(CONFIG.replace(decoder_layers=3, decoder_heads=4)))
    found = inspect(loaded, "a dog " * 10, target="Việt🎉", layer=2, head=3)
    with visit(found.html(), width=400) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.locator("#queries span").first.text_content() == "<s>"
        assert page.locator("#keys span").count() < 60
        page.check("#zoom")
        assert page.locator("#keys span").count() == 60
        cross = found.attention["decoder.cross_attention"].weights
        assert "“Việt” (1) reads “d” (2)" in hover(page, cross[2, 3], 1, 2)
        page.get_by_text("Encoder self-attention").first.click()
        assert page.locator("#overview button").count() == 4
        hover(page, found.attention["encoder.attention"].weights[1, 1], 3, 4)


@pytest.mark.browser
def test_a_classifier_of_one_token_in_a_notebook(load, visit):
    loaded = load(jf.Classifier(CONFIG.replace(ffn="none"), 2), labels=HOSTILE[:2])
    with visit("<meta charset=utf-8>" + inspect(loaded, "🎉")._repr_html_()) as page:
        frame = page.frames[-1]
        assert set(frame.locator("#lens bdi").all_text_contents()) == set(HOSTILE[:2])
        assert frame.locator("#encoder-stream thead th").count() == 3
        assert "Too few tokens" in frame.inner_text("#verdict")


@pytest.mark.pretrained
def test_gpt2_with_128_tokens_fits_in_10_megabytes():
    loaded = jf.load("openai-community/gpt2")
    ids = loaded.tokenizer.encode(" ".join(f"Line {n} has {n * n} words." for n in range(30)))
    found = inspect(loaded, loaded.tokenizer.decode(ids[:128]))
    weights = found.attention["decoder.attention"].weights
    assert weights.shape == (12, 12, 128, 128)
    assert weights[4, 11].diagonal(-1).mean() > 0.9  # GPT-2's previous-token head.
    assert len(found.html().encode()) < 10_000_000
