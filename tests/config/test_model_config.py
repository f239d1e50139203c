"""Configs built in Python."""

import dataclasses

import pytest

import jaxformer as jf
from jaxformer.config import RunConfig, from_dict, to_dict


def test_a_config_is_frozen_and_hashable_with_its_options():
    config = jf.ModelConfig(options={"b": [1, 2], "a": 0.5})
    assert {config: 1}[jf.ModelConfig(options={"a": 0.5, "b": [1, 2]})] == 1
    assert config != config.replace(options={"a": 0.5, "b": [1, 3]})
    config.options["b"].append(3)
    assert config.options["b"] == [1, 2]
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.width = 12


def test_derived_sizes_follow_an_override():
    config = jf.ModelConfig().replace(width=48, heads=4)
    sizes = config.resolved_kv_heads, config.resolved_head_dim, config.resolved_ffn_width
    assert sizes == (4, 12, 192)
    assert config.replace(ffn="swiglu").resolved_ffn_width == 128
    assert config.replace(heads=5, head_dim=3).resolved_head_dim == 3


def test_the_two_named_designs():
    def design(c):
        return c.position, c.norm_placement, c.norm, c.ffn, c.resolved_kv_heads

    assert design(jf.ModelConfig.original()) == ("sinusoidal", "post", "layernorm", "relu", 6)
    assert design(jf.ModelConfig.modern()) == ("rope", "pre", "rmsnorm", "swiglu", 3)


def test_plain_data_round_trips():
    scaling = {"kind": "llama3", "factor": 8}
    config = RunConfig(model=jf.ModelConfig.modern(rope_scaling=scaling, options={"k": [1]}))
    assert from_dict(RunConfig, to_dict(config)) == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 5}, r"\(5\) does not divide model.width \(192\). Use one of 1, 2, 3, 4, 6"),
        ({"decoder_heads": 7}, r"decoder_heads \(7\) does not divide"),
        ({"kv_heads": 4}, r"kv_heads \(4\) does not divide model.heads \(6\)"),
        ({"position": "rope", "head_dim": 3}, "even model.head_dim"),
        ({"position": "ropes"}, "Did you mean 'rope'"),
        ({"ffn": "unheard_of"}, "--plugin"),
        ({"zero_init": True, "residual": False}, "nothing could be learned"),
        ({"position": "relative", "relative_buckets": 2}, "at least 4"),
        ({"widht": 8}, "Did you mean 'width'"),
        ({"layers": 0}, "layers is 0, but should be greater than 0"),
        ({"layers": True}, "should be a number"),
        ({"layers": 1.5}, "valid integer"),
        ({"dropout": 1}, "less than 1"),
        ({"norm_eps": float("nan")}, "finite"),
        ({"options": {"f": print}}, "numbers, text or lists"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(jf.InputError, match=message):
        jf.ModelConfig(**settings)
