"""The newer families against transformers, on random weights of odd shapes, in both directions."""

import json

import chex
import numpy as np
import pytest

import jaxformer as jf
from jaxformer import hub

pytestmark = pytest.mark.parity

SIZES = {
    "hidden_size": 18,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "intermediate_size": 23,
    "max_position_embeddings": 40,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 10}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 7}
GEMMA = SIZES | {"sliding_window": 5, "query_pre_attn_scalar": 7}
NEOX = {k: v for k, v in SIZES.items() if k not in ("num_key_value_heads", "head_dim")} | {
    "hidden_size": 30,
    "num_attention_heads": 3,
}
DEEPSEEK = NEOX | {
    "num_key_value_heads": 3,
    "kv_lora_rank": 7,
    "q_lora_rank": 9,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 5,
    "v_head_dim": 4,
    "moe_intermediate_size": 7,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}
ROBERTA = NEOX | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
DISTILBERT = {"dim": 30, "n_layers": 2, "n_heads": 3, "hidden_dim": 23}
# Each case's name starts with its model_type. Those with no more to it are also decoded.
DECODERS = {
    "qwen2": (
        "Qwen2ForCausalLM",
        SIZES | WINDOW | {"num_hidden_layers": 3, "max_window_layers": 1},
    ),
    "mistral": ("MistralForCausalLM", SIZES | {"sliding_window": 5}),
    "mistral like llama": (
        "MistralForCausalLM",
        SIZES | {"sliding_window": None, "rope_parameters": YARN | {"rope_theta": 20.0}},
    ),
    "mixtral": ("MixtralForCausalLM", SIZES | {"num_local_experts": 5, "sliding_window": 5}),
    "qwen3": (
        "Qwen3ForCausalLM",
        SIZES | WINDOW | {"layer_types": [SLIDING, FULL], "attention_bias": True},
    ),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        SIZES | WINDOW | EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2},
    ),
    "olmo2": ("Olmo2ForCausalLM", SIZES | {"tie_word_embeddings": True}),
    "gemma2": (
        "Gemma2ForCausalLM",
        GEMMA
        | {"num_hidden_layers": 3, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3_text": (
        "Gemma3ForCausalLM",
        GEMMA
        | {"num_hidden_layers": 4, "sliding_window_pattern": 3, "tie_word_embeddings": False}
        | {"rope_theta": 300.0, "rope_local_base_freq": 9.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gpt_neox": ("GPTNeoXForCausalLM", NEOX | {"rotary_pct": 0.4, "rotary_emb_base": 30}),
    "gpt_neox sequential": (
        "GPTNeoXForCausalLM",
        NEOX
        | {"use_parallel_residual": False, "tie_word_embeddings": True}
        | {"rotary_pct": 0.65, "rope_scaling": YARN | {"truncate": False, "beta_fast": 2.0}},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        DEEPSEEK
        | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_shared_experts": 2}
        | {"rope_scaling": YARN | {"mscale": 1.3, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v3 full-rank queries": (
        "DeepseekV3ForCausalLM",
        DEEPSEEK
        | {"q_lora_rank": None, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
        | {"rope_interleave": False, "norm_topk_prob": False, "attention_bias": True},
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        SIZES
        | EXPERTS
        | {"num_hidden_layers": 4, "layer_types": [LINEAR, LINEAR, FULL, LINEAR]}
        | {"mlp_only_layers": [0], "shared_expert_intermediate_size": 11}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
        | {"linear_key_head_dim": 5, "linear_value_head_dim": 7, "partial_rotary_factor": 0.4}
        # A head's output can be near 0, where a tiny epsilon lets its norm magnify rounding.
        | {"rms_norm_eps": 1e-3},
    ),
}
ENCODERS = {
    "roberta": ("RobertaModel", ROBERTA),
    "roberta masked": ("RobertaForMaskedLM", ROBERTA | {"pad_token_id": 2}),
    "roberta classifier": ("RobertaForSequenceClassification", ROBERTA | {"num_labels": 5}),
    "xlm-roberta": ("XLMRobertaForSequenceClassification", ROBERTA | {"num_labels": 3}),
    "distilbert": ("DistilBertForMaskedLM", DISTILBERT | {"sinusoidal_pos_embds": True}),
    "distilbert classifier": ("DistilBertForSequenceClassification", DISTILBERT),
}
CASES = DECODERS | ENCODERS


def assert_close(ours, theirs):
    assert theirs.std() > 0.1
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_import_and_export(case, transformers, their_model, their_outputs, outputs, tmp_path):
    theirs = their_model(*CASES[case])
    theirs.save_pretrained(tmp_path / "in")
    model, variables, _, labels = hub.import_model(tmp_path / "in")
    headless = isinstance(model, jf.Encoder)
    expected = their_outputs(theirs.base_model if headless else theirs)
    assert_close(outputs(model, variables), expected)

    name = hub.export_hf(tmp_path / "out", model, variables, None, labels)
    assert name == type(theirs.base_model if headless else theirs).__name__
    back, report = getattr(transformers, name).from_pretrained(
        tmp_path / "out",
        output_loading_info=True,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    assert back.config.model_type == case.split()[0]
    assert not report["unexpected_keys"]
    assert all("pooler" in key for key in report["missing_keys"])
    assert_close(their_outputs(back), expected)
    again, weights, _, _ = hub.import_model(tmp_path / "out")
    assert again.config.hf_model_type == model.config.hf_model_type
    chex.assert_trees_all_equal(weights, variables)


@pytest.mark.parametrize("case", [case for case in DECODERS if " " not in case])
def test_greedy_tokens_past_the_window(case, torch, their_model, tmp_path):
    theirs = their_model(*CASES[case])
    theirs.save_pretrained(tmp_path)
    model, variables, _, _ = hub.import_model(tmp_path)
    prompts = np.random.default_rng(0).integers(3, 41, (4, 7))
    theirs.generation_config.eos_token_id = None
    expected = theirs.generate(
        torch.tensor(prompts), attention_mask=torch.ones(4, 7), max_new_tokens=12, do_sample=False
    )[:, 7:]
    assert len(expected.unique()) > 2
    ours = jf.generate(model, variables, prompts, max_new_tokens=12)
    assert ours.tokens.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("case", "published", "in_memory"),
    [
        ("mixtral", "block_sparse_moe.experts.4.w3.weight", "mlp.experts.gate_up_proj"),
        ("qwen3_next", "mlp.experts.4.up_proj.weight", "mlp.experts.gate_up_proj"),
        ("gpt_neox", "embed_out.weight", "lm_head.weight"),
    ],
)
def test_both_layouts_on_disk(case, published, in_memory, their_model, tmp_path):
    theirs, found = their_model(*CASES[case]), []
    for name, original in ((published, True), (in_memory, False)):
        theirs.save_pretrained(tmp_path / name, save_original_format=original, max_shard_size="9KB")
        index = json.loads((tmp_path / name / "model.safetensors.index.json").read_text())
        assert any(stored.endswith(name) for stored in index["weight_map"])
        found.append(hub.import_model(tmp_path / name)[1])
    chex.assert_trees_all_equal(*found)
