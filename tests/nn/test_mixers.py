"""Latent attention and gated DeltaNet: alone, in a hybrid model, and against transformers."""

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.errors import InputError
from jaxformer.models import init_cache, param_shapes
from jaxformer.nn import GatedDeltaNet, LatentAttention, Mask

LATENT = {"rank": 7, "query_rank": 5, "rope_dim": 4, "value_dim": 3}
DELTA = {"key_heads": 2, "value_heads": 4, "key_dim": 5, "value_dim": 3, "convolution": 3}
CONFIG = jf.ModelConfig(
    vocab_size=11,
    width=12,
    layers=2,
    heads=2,
    head_dim=10,
    ffn="none",
    position="rope",
    bias=False,
    latent=LATENT,
    gated_delta=DELTA,
)
HYBRID = CONFIG.replace(layer_pattern=[{"attention": "gated_delta"}, {"attention": "latent"}])
MODEL = jf.LanguageModel(HYBRID)
TOKENS = np.random.default_rng(0).integers(0, 11, (2, 40))
X = np.random.default_rng(0).standard_normal((2, 70, 12), np.float32)
apply = jax.jit(MODEL.apply)


@pytest.fixture(scope="module")
def variables(random_variables):
    return random_variables(MODEL)


@pytest.fixture(scope="module")
def alone(variables):
    return np.asarray(apply(variables, TOKENS))


def test_padding_and_packing_change_nothing(variables, alone):
    # The second document starts inside a chunk and crosses into the next. Both have gaps.
    ids, real = np.array([[1] * 18 + [2] * 22]), np.ones((1, 40), bool)
    real[0, [0, 1, 2, 12, 13, 25, 39]] = False
    packed = np.zeros_like(ids)
    packed[real] = [*TOKENS[0, :13], *TOKENS[1, :20]]
    logits = np.asarray(apply(variables, packed, real, segment_ids=ids))
    np.testing.assert_allclose(logits[real], [*alone[0, :13], *alone[1, :20]], atol=2e-5)


def test_a_cache_gives_the_logits_of_the_whole_row(variables, alone):
    real = np.ones((2, 40), bool)
    real[0, :5] = real[0, 37] = real[1, 30:36] = False
    tokens = np.zeros_like(TOKENS)
    for row in range(2):
        tokens[row, real[row]] = TOKENS[row, : real[row].sum()]
    cache, pieces = init_cache(MODEL, 2, 40), []
    for cut in np.split(np.arange(40), range(36, 40)):
        logits, cache = apply(variables, tokens[:, cut], real[:, cut], cache=cache)
        pieces.append(logits)
    for logits, own, expected in zip(np.concatenate(pieces, 1), real, alone, strict=True):
        np.testing.assert_allclose(logits[own], expected[: own.sum()], atol=2e-5)


@pytest.mark.parametrize("capacity", [8, 1000])
def test_what_the_caches_hold(capacity):
    delta, latent = jax.eval_shape(lambda: init_cache(MODEL, 1, capacity)).layers
    assert sum(x.size for x in jax.tree.leaves(delta)) == 4 * 5 * 3 + 2 * (10 + 10 + 12)
    assert sum(x.size for x in jax.tree.leaves(latent)) == capacity * (7 + 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention": "gated_delta", "window": 4}, "gated_delta .* cannot have a window"),
        ({"attention": "gated_delta", "gated_delta": {"key_heads": 3}}, "does not divide"),
        ({"attention": "latent", "latent": {"rope_dim": 3}}, "must be even"),
        ({"attention": "latent", "latent": {"rope_dim": 10}}, "below the 10"),
        ({"attention": "latent", "qk_norm": True}, "model.qk_norm=false"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        CONFIG.replace(**changes)


def test_gated_delta_refuses_masks_that_it_cannot_follow(variables):
    with pytest.raises(InputError, match=r"gated_delta .* an encoder"):
        param_shapes(jf.Classifier(HYBRID, 2))
    with pytest.raises(InputError, match=r"gated_delta .* dense attention_mask"):
        apply(variables, TOKENS, attention_mask=np.ones((1, 40, 40), bool))


def randomised(torch, module):
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data = torch.randn_like(weight) / 2
    return {name: w.detach().numpy().T for name, w in module.named_parameters()}


@pytest.mark.parity
def test_latent_attention_equals_deepseek_v3():
    import torch
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as theirs

    config = theirs.DeepseekV3Config(
        hidden_size=12,
        num_attention_heads=2,
        num_key_value_heads=2,
        kv_lora_rank=7,
        q_lora_rank=5,
        v_head_dim=3,
        rope_interleave=False,
        qk_rope_head_dim=4,
        qk_nope_head_dim=6,
        attn_implementation="eager",
    )
    module, x = theirs.DeepseekV3Attention(config, 0), torch.tensor(X)
    w = randomised(torch, module)
    angles = theirs.DeepseekV3RotaryEmbedding(config)(x, torch.arange(70)[None])
    expected, _ = module(x, angles, torch.full((70, 70), -torch.inf).triu(1)[None, None])
    params = {
        "query_down": {"kernel": w["q_a_proj.weight"]},
        "query_norm": {"scale": w["q_a_layernorm.weight"]},
        "query": {"kernel": w["q_b_proj.weight"]},
        "latent": {"kernel": w["kv_a_proj_with_mqa.weight"]},
        "latent_norm": {"scale": w["kv_a_layernorm.weight"]},
        "key_value_up": w["kv_b_proj.weight"],
        "out": {"kernel": w["o_proj.weight"]},
    }
    ours = jax.jit(LatentAttention(CONFIG).apply)({"params": params}, X, Mask(causal=True))
    np.testing.assert_allclose(ours, expected.detach(), atol=1e-5)


@pytest.mark.parity
def test_gated_delta_equals_qwen3_next():
    import torch
    from transformers.models.qwen3_next import modeling_qwen3_next as theirs

    config = theirs.Qwen3NextConfig(
        hidden_size=12,
        rms_norm_eps=1e-5,
        linear_conv_kernel_dim=3,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=5,
        linear_value_head_dim=3,
    )
    module = theirs.Qwen3NextGatedDeltaNet(config, 0)
    w = randomised(torch, module)
    kernels = np.split(w["in_proj_qkvz.weight"].reshape(12, 2, -1), [5, 10, 16], -1)
    kernels += np.split(w["in_proj_ba.weight"].reshape(12, 2, -1), 2, -1)
    names = ["query", "key", "value", "gate", "strength", "decay"]
    taps = np.split(w["conv1d.weight"][:, 0], [10, 20], -1)
    params = {
        **{name: {"kernel": k.reshape(12, -1)} for name, k in zip(names, kernels, strict=True)},
        **{f"{name}_convolution": {"taps": t} for name, t in zip(names, taps, strict=False)},
        "decay_log_rate": w["A_log"],
        "decay_bias": w["dt_bias"],
        "norm": {"scale": w["norm.weight"]},
        "out": {"kernel": w["out_proj.weight"]},
    }
    ours = jax.jit(GatedDeltaNet(CONFIG).apply)({"params": params}, X)
    np.testing.assert_allclose(ours, module(torch.tensor(X)).detach(), atol=5e-5)
