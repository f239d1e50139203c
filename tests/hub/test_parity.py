"""Small random models against transformers, in both directions."""

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer import hub

pytestmark = pytest.mark.parity

GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 24}
COMMON = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
    "max_position_embeddings": 32,
}
T5 = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 3}
BART = {
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 20,
    "max_position_embeddings": 24,
    "decoder_start_token_id": 0,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 16,
}
UNTIED = {"tie_word_embeddings": False}
THEIRS = [
    ("GPT2LMHeadModel", GPT2),
    (
        "GPT2LMHeadModel",
        GPT2
        | UNTIED
        | {"n_inner": 20, "scale_attn_weights": False, "activation_function": "gelu"}
        | {"layer_norm_epsilon": 0.01},
    ),
    ("LlamaForCausalLM", COMMON | {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    ("LlamaForCausalLM", COMMON | {"head_dim": 12, "rope_parameters": LLAMA3, "mlp_bias": True}),
    (
        "LlamaForCausalLM",
        COMMON
        | {"attention_bias": True, "hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01}
        | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 20.0}},
    ),
    ("Qwen2ForCausalLM", COMMON | {"num_key_value_heads": 1, "rope_theta": 30.0}),
    (
        "Qwen2ForCausalLM",
        COMMON
        | {"num_key_value_heads": 2, "use_sliding_window": True, "sliding_window": 4}
        | {"max_window_layers": 0},
    ),
    ("BertModel", COMMON | {"type_vocab_size": 3}),
    ("BertForMaskedLM", COMMON | {"hidden_act": "gelu_new", "layer_norm_eps": 0.01}),
    ("BertForSequenceClassification", COMMON | {"num_labels": 5}),
    (
        "T5ForConditionalGeneration",
        T5 | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
    ),
    (
        "T5ForConditionalGeneration",
        T5 | UNTIED | {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1},
    ),
    ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-silu", "num_layers": 1}),
    ("BartForConditionalGeneration", BART),
    ("BartForConditionalGeneration", BART | UNTIED | {"scale_embedding": True}),
    ("MarianMTModel", BART | {"scale_embedding": True, "activation_function": "swish"}),
    ("MarianMTModel", BART | {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 45}),
]
AUTO = {
    jf.LanguageModel: "AutoModelForCausalLM",
    jf.Seq2Seq: "AutoModelForSeq2SeqLM",
    jf.Classifier: "AutoModelForSequenceClassification",
    jf.Encoder: "AutoModel",
}


def assert_close(ours, theirs):
    assert theirs.std() > 0.1
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "settings"), THEIRS)
def test_import(name, settings, their_model, their_outputs, outputs, tmp_path):
    theirs = their_model(name, settings)
    theirs.save_pretrained(tmp_path)
    model, variables, tokenizer, _ = hub.import_model(tmp_path)
    assert tokenizer is None
    assert_close(
        outputs(model, variables),
        their_outputs(theirs.bert if name == "BertForMaskedLM" else theirs),
    )


def test_import_t5_with_its_own_head_as_version_5_saves_it(
    torch, their_model, their_outputs, outputs, tmp_path
):
    theirs = their_model(*THEIRS[11])
    theirs.lm_head.weight = torch.nn.Parameter(torch.randn(41, 16) / 4)
    theirs.save_pretrained(tmp_path)
    model, variables, _, _ = hub.import_model(tmp_path)
    assert not model.config.tie_embeddings
    assert_close(outputs(model, variables), their_outputs(theirs))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_import_half_precision_shards(dtype, torch, their_model, their_outputs, outputs, tmp_path):
    theirs = their_model(*THEIRS[0]).to(getattr(torch, dtype))
    theirs.save_pretrained(tmp_path, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model, variables, _, _ = hub.import_model(tmp_path)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}
    assert_close(outputs(model, variables), their_outputs(theirs.float()))


def test_import_token_types_and_pooler(torch, their_model, batch, tmp_path):
    theirs = their_model(*THEIRS[7])
    theirs.save_pretrained(tmp_path)
    model, variables, _, _ = hub.import_model(tmp_path)
    tokens, types = batch[0], batch[0] % 3
    expected = theirs(torch.tensor(tokens), token_type_ids=torch.tensor(types)).pooler_output

    def pooled(self):
        return self.pool(self(tokens, token_types=types))

    assert_close(jax.jit(lambda v: model.apply(v, method=pooled))(variables), expected.numpy())


@pytest.mark.parametrize("model_type", hub.families.FAMILIES)
def test_defaults_are_those_of_transformers(model_type, transformers):
    family = hub.families.FAMILIES[model_type]
    config = transformers.AutoConfig.for_model(model_type)
    for key, default in family.defaults.items():
        if default is not None and key != "sliding_window":  # It is None unless in use.
            assert getattr(config, key, default) == default, key


def test_export(case, models, random_variables, transformers, their_outputs, outputs, tmp_path):
    model = models[case]
    variables = random_variables(model)
    hub.export_hf(tmp_path, model, variables)
    theirs, report = getattr(transformers, AUTO[type(model)]).from_pretrained(
        tmp_path,
        output_loading_info=True,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    assert theirs.config.model_type == case.split("-")[0]
    assert not report["unexpected_keys"]
    assert all("pooler" in key for key in report["missing_keys"])
    assert_close(outputs(model, variables), their_outputs(theirs))


@pytest.mark.parametrize("case", ["gpt2-classic", "qwen2", "t5-gated", "marian-interleaved"])
def test_export_generates_the_same_tokens(case, models, random_variables, transformers, tmp_path):
    translates = isinstance(models[case], jf.Seq2Seq)
    tokenizer = jf.Tokenizer.train(
        "char",
        ["the quick brown fox jumps over a lazy dog"],
        task="translation" if translates else "lm",
    )
    config = models[case].config.replace(vocab_size=tokenizer.vocab_size, window=None)
    model = models[case].clone(config=config)
    variables = random_variables(model)
    hub.export_hf(tmp_path, model, variables, tokenizer)

    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)("a fox", return_tensors="pt")
    assert inputs.input_ids[0].tolist() == tokenizer.encode("a fox")
    theirs = getattr(transformers, AUTO[type(model)]).from_pretrained(tmp_path)
    expected = theirs.generate(**inputs, max_new_tokens=8)[0].tolist()
    expected = expected[1 if translates else inputs.input_ids.shape[1] :]
    ours = jf.generate(
        model,
        variables,
        np.array([tokenizer.encode("a fox")]),
        max_new_tokens=8,
        start_ids=[tokenizer.start_id] if translates else (),
        stop_ids=tokenizer.stop_ids,
        banned_ids=tokenizer.banned_ids,
    )
    assert ours.tokens[0, : len(expected)].tolist() == expected
