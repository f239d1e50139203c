"""Real checkpoints against transformers."""

import pytest

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize(
    ("name", "checks"),
    [
        ("openai-community/gpt2", ["greedy_tokens"]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ["greedy_tokens", "chat_template"]),
        ("google-bert/bert-base-uncased", []),
        ("FacebookAI/roberta-base", []),
        ("distilbert/distilbert-base-uncased", []),
        ("google-t5/t5-small", ["greedy_tokens"]),
    ],
)
def test_matches_transformers(name, checks, record_property):
    from scripts.compare_pretrained import compare

    result = compare(name)
    record_property("comparison", result)
    assert result["same"] == dict.fromkeys(["token_ids", *checks], True)
    assert result["relative"] <= 1e-3
