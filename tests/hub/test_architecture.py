"""Reading config.json, with no weights."""

import json
import operator

import pytest

import jaxformer as jf
from jaxformer import hub
from jaxformer.config import RopeScaling
from jaxformer.config.layers import layer_configs
from jaxformer.models import count_params, param_shapes


@pytest.fixture
def read(tmp_path):
    def run(model_type, **settings):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
        return hub.read_architecture(tmp_path / "config.json")

    return run


LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@pytest.mark.parametrize(
    ("model_type", "settings", "parameters"),
    [
        ("gpt2", {}, 124_439_808),
        ("bert", {}, 109_482_240),
        ("t5", {}, 60_506_624),
        ("llama", LLAMA_70B, 70_553_706_496),
        ("mistral", {}, 7_241_732_096),
        ("mixtral", {}, 46_702_792_704),
        ("gemma2", {}, 2_614_341_888),
        ("gpt_neox", {}, 20_554_567_680),
        ("distilbert", {}, 66_362_880),
    ],
)
def test_omitted_keys_give_the_published_sizes(read, model_type, settings, parameters):
    model, labels = read(model_type, **settings)
    assert (count_params(param_shapes(model)), labels) == (parameters, None)


def test_both_forms_of_rope(read):
    scaling = {"factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 5.0}
    old = read("llama", rope_theta=500, rope_scaling={"type": "llama3", **scaling})[0]
    new = read("llama", rope_parameters={"rope_type": "llama3", "rope_theta": 500, **scaling})[0]
    assert old == new
    assert old.config.rope_base == 500
    assert old.config.rope_scaling == RopeScaling(
        kind="llama3",
        factor=8,
        original_max_len=2048,
        low_frequency_factor=2,
        high_frequency_factor=5,
    )


def test_settings_that_are_easy_to_misread(read):
    assert read("qwen2", sliding_window=8, max_window_layers=0)[0].config.window is None
    assert read("qwen2", use_sliding_window=True, max_window_layers=32)[0].config.window is None
    assert read("qwen2", num_attention_heads=4, num_key_value_heads=None)[0].config.kv_heads is None
    assert read("gpt2", num_attention_heads=6)[0].config.heads == 6
    flan = read("t5", feed_forward_proj="gated-gelu", tie_word_embeddings=False)[0].config
    assert (flan.ffn, flan.tie_embeddings, flan.logit_scale) == ("geglu", False, 1)


def test_layers_follow_each_familys_rule(read):
    def each(key, model_type, **settings):
        layers = layer_configs(read(model_type, **settings)[0].config)
        return [operator.attrgetter(key)(layer) for layer in layers]

    assert each("window", "qwen2", use_sliding_window=True) == [None] * 28 + [4096] * 4
    assert each("window", "gemma2") == [4096, None] * 13
    assert each("rope_base", "gemma3_text") == ([1e4] * 5 + [1e6]) * 4 + [1e4] * 2
    assert each("attention", "qwen3_next") == (["gated_delta"] * 3 + ["standard"]) * 12
    assert each("moe.experts", "deepseek_v3") == [None] * 3 + [256] * 58
    dense = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    assert each("ffn_width", "qwen3_moe", **dense) == [6144, 768, 6144, 6144, 6144, 768]


def test_the_pattern_is_as_short_as_it_can_be(read):
    for model_type, sizes in {"qwen2": (0, 0), "gemma3_text": (0, 6), "qwen3_next": (0, 4)}.items():
        config = read(model_type)[0].config
        assert (len(config.first_layers), len(config.layer_pattern)) == sizes


def test_deepseeks_own_code_is_not_needed(read):
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    assert read("deepseek_v3", auto_map=code) == read("deepseek_v3")


def test_labels_are_in_the_order_of_their_ids(read):
    names = {str(i): f"class {i}" for i in sorted(range(12), key=str)}
    model, labels = read("bert", architectures=["BertForSequenceClassification"], id2label=names)
    assert isinstance(model, jf.Classifier)
    assert (model.num_classes, labels) == (12, [f"class {i}" for i in range(12)])


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("mamba", {}, "unsupported model_type 'mamba'.*gpt2, llama"),
        (None, {}, "no model_type"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "its own Python code"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.*dynamic"),
        ("qwen2", {"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.*longrope"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters lacks factor"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "lacks high_freq"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "LlamaForToken"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types.*each of the 32 layers"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 32}, "no sliding_window"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 32}, "layer_types.*chunked_attention"),
        ("mistral", {"layer_types": ["full_attention"] * 32}, "layer_types"),
        ("qwen3_moe", {"mlp_only_layers": 2}, "mlp_only_layers"),
        ("qwen3_next", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters"),
        ("gpt_neox", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("gpt_neox", {"attention_bias": False}, "attention_bias"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"num_key_value_heads": 8}, "num_key_value_heads"),
        ("deepseek_v3", {"auto_map": {"AutoModel": "mine.Model"}}, "its own Python code"),
        ("roberta", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("distilbert", {"architectures": ["DistilBertForQuestionAnswering"]}, "QuestionAnswering"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "quick_gelu"}, "activation_function"),
        ("gpt2", {"n_embd": "wide"}, "n_embd should be a whole number"),
        ("gpt2", {"n_head": 5}, "does not divide"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("t5", {"feed_forward_proj": "gated-relu"}, "feed_forward_proj"),
        ("t5", {"dense_act_fn": "gelu", "is_gated_act": True}, "dense_act_fn"),
        ("bart", {"normalize_before": True}, "normalize_before"),
        ("marian", {"static_position_embeddings": False}, "static_position_embeddings"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(read, model_type, settings, message):
    with pytest.raises(jf.InputError, match=message):
        read(model_type, **settings)


def test_files_and_paths(tmp_path):
    with pytest.raises(jf.InputError, match=r"no config\.json"):
        hub.read_architecture(tmp_path)
    with pytest.raises(jf.InputError, match="There is no file"):
        hub.read_architecture(str(tmp_path / "config.json"))
    with pytest.raises(jf.InputError, match="There is no folder"):
        hub.read_architecture(str(tmp_path / "mistyped"))
    (tmp_path / "config.json").write_text('{"model_type": "gp')
    with pytest.raises(jf.InputError, match="not valid JSON"):
        hub.read_architecture(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}\r\n', encoding="utf-8-sig")
    assert hub.read_architecture(tmp_path)[0].config.width == 768
