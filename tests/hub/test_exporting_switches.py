"""Export refuses a switch that the model's family lacks, and never drops it on the way."""

import pytest

import jaxformer as jf
from jaxformer import hub

EVERY = "gpt2 llama qwen2 bert t5 bart marian"


@pytest.mark.parametrize(
    ("key", "value", "families"),
    [
        ("norm_placement", "sandwich", EVERY),
        ("norm_placement", "output", EVERY),
        ("centered_gains", True, EVERY),
        ("attention_softcap", 5, EVERY),
        ("attention_gate", True, EVERY),
        ("logit_softcap", 5, EVERY),
        ("parallel", True, "gpt2 llama qwen2 t5"),
        ("rope_layout", "interleaved", "llama qwen2"),
        ("rope_fraction", 0.5, "qwen2"),
        ("pooler_activation", "relu", "bert"),
    ],
)
def test_the_switch_is_named(key, value, families, models, tmp_path):
    for family in families.split():
        model = models[family].clone(config=models[family].config.replace(**{key: value}))
        with pytest.raises(jf.InputError, match=f"model.{key}="):
            hub.export_hf(tmp_path / "out", model, {})
