import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import jaxformer as jf


@pytest.fixture
def probe(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    module = importlib.import_module("position_probe")
    monkeypatch.setattr(module, "TOKENS", 4096)
    return module


def test_r_squared_is_that_of_least_squares(probe):
    x, noise = np.random.default_rng(0).standard_normal((2, 500))
    y = 3 * x + 2 * noise + 7
    expected = stats.linregress(x, y).rvalue ** 2
    assert probe.r_squared(x[:, None], y, x[:, None], y) == pytest.approx(expected, abs=1e-4)


def test_removal_leaves_no_correlation_and_its_control_is_as_large(probe):
    removal = importlib.import_module("position_removal")
    random = np.random.default_rng(0)
    x = random.standard_normal((2000, 6)) @ random.standard_normal((6, 6))
    x -= x.mean(0)
    y = x[:, 0] + random.standard_normal(2000)
    own, control = removal.erasers(x, y, random)[:2]
    assert probe.r_squared(x - x @ own, y, x - x @ own, y) < 1e-4
    assert probe.r_squared(x - x @ control, y, x - x @ control, y) > 0.3
    assert np.linalg.matrix_rank(own) == 1
    assert np.linalg.norm(x @ control) == pytest.approx(np.linalg.norm(x @ own))


@pytest.mark.parametrize("position", ["learned", "none"])
def test_position_is_read_only_where_it_can_be(probe, position, random_variables):
    config = jf.ModelConfig(vocab_size=9, width=32, layers=1, heads=2, max_len=8, position=position)
    model = jf.LanguageModel(config)
    # In a text that repeats with the window's length, aligned windows would give the position away.
    text = np.arange(999) % 8
    found = probe.probe_model(model, random_variables(model)["params"], text, 8, seed=0)
    assert max(found["shuffled labels"]) < 0.1
    if position == "learned":
        assert min(found["trained"][0], found["untrained"][0], found["unmasked"][0]) > 0.99
    else:  # Without positions, only the causal mask tells them apart.
        assert max(found["trained"][0], *found["unmasked"]) < 0.02
        assert found["trained"][1] > 0.2
