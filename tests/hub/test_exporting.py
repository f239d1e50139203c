"""Export, checked by importing the result. test_parity.py checks it against transformers."""

import json
from pathlib import Path

import chex
import numpy as np
import pytest

import jaxformer as jf
from jaxformer import hub
from jaxformer.api.loaded import LoadedModel
from jaxformer.config import DataConfig, DecodingConfig, ModelConfig, RunConfig
from jaxformer.config.registry import load_plugin


def test_round_trip(case, models, random_variables, outputs, tmp_path):
    model = models[case]
    variables = random_variables(model)
    hub.export_hf(tmp_path, model, variables)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == case.split("-")[0]
    loaded, weights, tokenizer, _ = hub.import_model(tmp_path)
    assert (type(loaded), tokenizer) == (type(model), None)
    assert hub.read_architecture(tmp_path)[0] == loaded
    if "-" in case:
        np.testing.assert_allclose(outputs(loaded, weights), outputs(model, variables), atol=1e-4)
    else:
        chex.assert_trees_all_equal(weights, variables)


def test_tokenizer_and_labels_go_along(models, random_variables, tmp_path):
    model, labels = models["bert"], ["no", "peut-être", "yes"]
    tokenizer = jf.Tokenizer.train("char", ["some text"], task="classification")
    hub.export_hf(tmp_path, model, random_variables(model), tokenizer, labels)
    _, _, loaded, names = hub.import_model(tmp_path)
    assert (loaded.fingerprint, names) == (tokenizer.fingerprint, labels)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gpt2", {"position": "alibi"}, "GPT-2, needs model.position=learned, not alibi. "),
        ("gpt2", {"norm_placement": "post"}, "needs model.norm_placement=pre, not post. "),
        ("gpt2", {"residual": False, "window": 4}, "model.window=null, not 4; model.residual=true"),
        ("gpt2", {"ffn": "none"}, "model.ffn=gelu, not none. "),
        ("gpt2", {"head_dim": 8}, "model.head_dim=4, not 8"),
        ("gpt2", {"heads": 3, "head_dim": 5}, "model.heads"),
        ("llama", {"rope_layout": "interleaved"}, "Llama, needs model.rope_layout=halves, not i"),
        ("llama", {"qk_norm": True, "attention_scale": 0.5}, "model.attention_scale=null, not 0.5"),
        ("llama", {"first_layers": [{"ffn_width": 8}]}, "model.ffn_width=42, not 8. "),
        ("llama", {"first_layers": [{"qkv_bias": True}]}, "model.qkv_bias=false, not true"),
        ("llama", {"position": "learned", "layer_pattern": [{"position": "rope"}]}, "not learned"),
        ("llama", {"layer_pattern": [{"window": 2}, {"window": 3}]}, "model.window=null, not 2"),
        ("llama", {"hf_model_type": "lama"}, "model.hf_model_type is 'lama'. Use one of gpt2"),
        ("mixtral", {"moe": {"experts": 3, "router": "sigmoid"}}, "model.moe.router=softmax, not"),
        ("llama", {"ffn": "relu2"}, "model.ffn=swiglu, not relu2. "),
        ("llama", {"head_bias": True}, "model.head_bias=false, not true. "),
        ("bert", {"pooling": "mean"}, "BERT, needs model.pooling=first, not mean. "),
        ("bert", {"pooler": False}, "model.pooler=true"),
        ("t5", {"decoder_ffn_width": 8}, "T5, needs model.decoder_ffn_width=64, not 8. "),
        ("marian", {"norm_eps": 0.1}, "Marian, needs model.norm_eps=1e-05, not 0.1. "),
        ("marian", {"norm_placement": "pre"}, "model.norm_placement=post, not pre. "),
    ],
)
def test_the_switch_in_the_way_is_named(case, changes, message, models, tmp_path):
    model = models[case].clone(config=models[case].config.replace(**changes))
    with pytest.raises(jf.InputError) as error:
        hub.export_hf(tmp_path / "out", model, {})
    assert message in str(error.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("case", "changes", "expected"),
    [
        ("llama", {"hf_model_type": "mistral"}, "MistralForCausalLM"),
        ("llama", {"hf_model_type": "mistral", "qk_norm": True}, "Qwen3ForCausalLM"),
        ("llama", {"window": 4}, "Qwen2ForCausalLM"),  # Though Mistral would need no rewrite.
        ("bert", {"hf_model_type": "xlm-roberta"}, "XLMRobertaForSequenceClassification"),
        ("bert-encoder", {"norm_eps": 1e-12}, "BertModel"),
    ],
)
def test_which_family_is_chosen(
    case, changes, expected, models, random_variables, tmp_path, caplog
):
    model = models[case].clone(config=models[case].config.replace(**changes))
    assert hub.export_hf(tmp_path, model, random_variables(model)) == expected
    assert ("no longer fits its family, Mistral" in caplog.text) == ("qk_norm" in changes)


@pytest.mark.parametrize(("family", "name"), [("distilbert", "DistilBert"), ("roberta", "Roberta")])
def test_a_fine_tuned_encoder_returns_to_its_family(
    family, name, cli, models, random_variables, tmp_path
):
    tokenizer = jf.Tokenizer.train("char", ["good bad"], task="classification")
    config = models["bert-encoder"].config.replace(hf_model_type=family, norm_eps=1e-12, layers=1)
    model = jf.Encoder(config)
    hub.export_hf(tmp_path / "in", model, random_variables(model), tokenizer)
    rows = [f"{word}{'o' * i},{word}" for i in range(10) for word in ("good", "bad")]
    (tmp_path / "data.csv").write_text("\n".join(["text,label", *rows]))
    settings = ["task=classification", "train.steps=1", "train.batch_size=8", "data.max_len=16"]
    sources = [f"init_from={tmp_path / 'in'}", f"data.train={tmp_path / 'data.csv'}"]
    trained = cli("train", "finetune", *settings, *sources, "--out", tmp_path / "run")
    assert trained.exit_code == 0, trained.stderr
    result = cli("export", tmp_path / "run", "--format", "hf", "--out", tmp_path / "out")
    assert f"Wrote a {name}ForSequenceClassification" in result.stdout


def test_deepseeks_draft_layer_is_skipped(random_variables, tmp_path):
    sizes = {"vocab_size": 11, "width": 8, "heads": 2, "layers": 2}
    moe = {"experts": 4, "router": "sigmoid", "shared_experts": 1}
    model = jf.LanguageModel(
        ModelConfig.modern(**sizes, attention="latent", kv_heads=None, moe=moe)
    )
    assert hub.export_hf(tmp_path, model, random_variables(model)) == "DeepseekV3ForCausalLM"
    path = tmp_path / "config.json"
    shorter = json.loads(path.read_text()) | {"num_hidden_layers": 1}
    path.write_text(json.dumps(shorter))
    with pytest.raises(jf.InputError, match=r"unexpected: model\.layers\.1\."):
        hub.import_model(tmp_path)
    path.write_text(json.dumps(shorter | {"num_nextn_predict_layers": 1}))
    assert hub.import_model(tmp_path)[0].config.layers == 1


def test_a_registered_variant_is_named(tmp_path):
    load_plugin(Path(__file__).parents[1] / "plugins" / "gated_attention.py")
    with pytest.raises(jf.InputError, match=r"model\.attention=standard, not gated"):
        hub.export_hf(tmp_path, jf.LanguageModel(ModelConfig(attention="gated")), {})


def test_nothing_is_overwritten(models, random_variables, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for target in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(jf.InputError, match="not an empty folder"):
            hub.export_hf(target, models["gpt2"], random_variables(models["gpt2"]))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_write_leaves_the_folder_empty(models, random_variables, tmp_path, monkeypatch):
    def full(self, folder):
        raise OSError("No space left on device")

    monkeypatch.setattr(jf.Tokenizer, "save", full)
    model, tokenizer = models["gpt2"], jf.Tokenizer.train("char", ["abc"])
    with pytest.raises(OSError, match="No space"):
        hub.export_hf(tmp_path, model, random_variables(model), tokenizer)
    assert not list(tmp_path.iterdir())


def test_arguments_that_do_not_fit_the_model(models, random_variables, tmp_path):
    with pytest.raises(jf.InputError, match="do not fit the model at params/head/"):
        hub.export_hf(tmp_path, models["gpt2"], random_variables(models["gpt2-classic"]))
    with pytest.raises(jf.InputError, match="3 classes, but 2 labels"):
        hub.export_hf(tmp_path, models["bert"], {}, None, ["a", "b"])


def test_command(cli, models, random_variables, tmp_path):
    model, tokenizer = models["gpt2"], jf.Tokenizer.train("char", ["some text"])
    variables = random_variables(model)
    hub.export_hf(tmp_path / "in", model, variables, tokenizer)
    arguments = ["export", tmp_path / "in", "--format", "hf", "--out", tmp_path / "out"]

    refused = cli(*arguments, "--beam-size", 2)
    assert refused.exit_code == 2
    assert "Only --format stablehlo takes --beam-size" in refused.stderr
    assert "Wrote a GPT2LMHeadModel" in cli(*arguments).stdout
    chex.assert_trees_all_equal(hub.import_model(tmp_path / "out")[1], variables)
    again = cli(*arguments)
    assert again.exit_code == 2
    assert "not an empty folder" in again.stderr


def test_command_takes_a_runs_settings(cli, models, random_variables, tmp_path, monkeypatch):
    model = models["marian"]
    run = RunConfig(
        task="translation",
        data=DataConfig(prefix="de: "),
        decoding=DecodingConfig(beam_size=3, length_penalty=0.5),
    )
    loaded = LoadedModel(model, random_variables(model), None, config=run)
    monkeypatch.setattr("jaxformer.api.load", lambda source: loaded)
    result = cli("export", "run", "--format", "hf", "--out", tmp_path / "hf")
    settings = json.loads((tmp_path / "hf" / "generation_config.json").read_text())
    assert (settings["num_beams"], settings["length_penalty"]) == (3, 0.5)
    assert "'de: '" in result.stdout

    seen = {}
    monkeypatch.setattr("jaxformer.hub.stablehlo.export_stablehlo", lambda *_, **k: seen.update(k))
    arguments = ["export", "run", "--format", "stablehlo", "--out", tmp_path / "program"]
    cli(*arguments)
    assert (seen["beam_size"], seen["length_penalty"], seen["prefix"]) == (3, 0.5, "de: ")
    cli(*arguments, "--beam-size", 1, "--prefix", "", "--max-len", 9, "--max-new-tokens", 5)
    assert [seen[k] for k in ("beam_size", "prefix", "max_len", "max_new_tokens")] == [1, "", 9, 5]
