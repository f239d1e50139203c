"""Small models of ours that have a Hugging Face equivalent, and small models of theirs."""

import json

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.config import ModelConfig

SIZES = {"vocab_size": 41, "max_len": 24, "width": 16, "layers": 2, "heads": 4}
BERT = {"norm_placement": "post", "embedding_norm": True, "pooling": "first", "pooler": True}
T5 = {"position": "relative", "norm": "rmsnorm", "bias": False, "relative_buckets": 8}
GEMMA = {"norm_placement": "sandwich", "centered_gains": True}
LLAMA3 = {"kind": "llama3", "factor": 4.0, "original_max_len": 16}


def _plain(**changes):
    return ModelConfig(**SIZES | changes)


def _modern(**changes):
    return ModelConfig.modern(**SIZES | changes)


def _original(**changes):
    return ModelConfig.original(**SIZES | changes)


# Each case's name starts with its model_type. Those with more to their name need a rewrite.
MODELS = {
    "gpt2": jf.LanguageModel(_plain(tie_embeddings=True, head_bias=False, ffn="gelu_tanh")),
    "gpt2-classic": jf.LanguageModel(_plain()),
    "gpt2-tied-head-bias": jf.LanguageModel(
        _plain(tie_embeddings=True, scale_embeddings=True, position="none", ffn="relu2")
    ),
    "gpt2-folded": jf.LanguageModel(
        _plain(
            position="sinusoidal",
            bias=False,
            kv_heads=2,
            tie_embeddings=True,
            scale_embeddings=True,
            logit_scale=0.5,
        )
    ),
    "llama": jf.LanguageModel(_modern(head_dim=6, rope_scaling=LLAMA3, rope_base=50.0)),
    "llama-folded": jf.LanguageModel(
        _modern(ffn="geglu", bias=True, qkv_bias=False, head_bias=False, scale_attention=False)
    ),
    "qwen2": jf.LanguageModel(_modern(qkv_bias=True, window=3, tie_embeddings=True)),
    "qwen2-odd-heads": jf.LanguageModel(_modern(heads=3, head_dim=4, logit_scale=2.0)),
    "qwen3-biased": jf.LanguageModel(_modern(qk_norm=True, qkv_bias=True, logit_scale=2.0)),
    "llama-layer-scales": jf.LanguageModel(_modern(layer_pattern=[{"attention_scale": 0.9}, {}])),
    "gemma2-folded": jf.LanguageModel(
        _modern(**GEMMA, attention_scale=0.3, tie_embeddings=True, logit_softcap=4.0)
    ),
    "gpt_neox-classic": jf.LanguageModel(_plain(position="rope", kv_heads=2)),
    "mixtral": jf.LanguageModel(_modern(moe={"experts": 3})),
    "bert": jf.Classifier(_plain(**BERT, token_types=2), 3),
    "bert-encoder": jf.Encoder(_plain(norm_placement="post", embedding_norm=True, bias=False)),
    "t5": jf.Seq2Seq(
        _plain(**T5, ffn="relu", tie_embeddings=True, scale_attention=False, logit_scale=0.25)
    ),
    "t5-gated": jf.Seq2Seq(_plain(**T5, ffn="geglu", decoder_layers=1, kv_heads=1, head_dim=6)),
    "t5-unscaled": jf.Seq2Seq(_plain(**T5, ffn="swiglu", tie_embeddings=True, layers=1)),
    "bart": jf.Seq2Seq(
        _plain(norm_placement="post", embedding_norm=True, tie_embeddings=True, decoder_heads=2)
    ),
    "bart-untied": jf.Seq2Seq(
        _original(embedding_norm=True, decoder_heads=2, kv_heads=1, scale_attention=False, layers=1)
    ),
    "marian": jf.Seq2Seq(_original(sinusoid_layout="halves", tie_embeddings=True, ffn="silu")),
    "marian-interleaved": jf.Seq2Seq(_original(tie_embeddings=True, logit_scale=0.5)),
    "marian-two-vocabularies": jf.Seq2Seq(_original(decoder_vocab_size=45, layers=1)),
}


@pytest.fixture(scope="session")
def models():
    return MODELS


@pytest.fixture(params=MODELS)
def case(request):
    return request.param


@pytest.fixture(scope="session")
def batch():
    """Source and target ids, and their masks. The second row of each is padded."""
    source, target = np.random.default_rng(0).integers(3, 41, (2, 2, 20), np.int32)
    return source, target[:, :7], np.arange(20) < [[20], [11]], np.arange(7) < [[7], [4]]


@pytest.fixture(scope="session")
def outputs(batch):
    """Our model's outputs for the real tokens of `batch`."""
    source, _, source_mask, target_mask = batch

    def run(model, variables):
        if isinstance(model, jf.Seq2Seq):
            return np.asarray(jax.jit(model.apply)(variables, *batch))[target_mask]
        result = np.asarray(jax.jit(model.apply)(variables, source, source_mask))
        return result if isinstance(model, jf.Classifier) else result[source_mask]

    return run


@pytest.fixture(scope="module")
def torch():
    import torch

    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture
def their_model(torch, transformers):
    def make(name, settings):
        kind = getattr(transformers, name)
        ids = {"vocab_size": 41, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        torch.manual_seed(0)
        config = kind.config_class(**ids | json.loads(json.dumps(settings)))
        config._attn_implementation = "eager"  # The fused kernel leaves out Gemma 2's cap.
        config._experts_implementation = "eager"  # The grouped product refuses odd widths.
        model = kind(config).eval()
        for key, tensor in model.state_dict().items():
            if not (name == "MarianMTModel" and "embed_positions" in key):
                is_gain = tensor.ndim == 1 and key.endswith("weight")
                # Qwen3-Next stores most gains as offsets from 1. Around 2, they would magnify
                # float32's rounding past the tolerance.
                offset = name.startswith("Qwen3Next") and "linear_attn" not in key
                tensor.normal_(float(is_gain and not offset), 0.25)
        return model

    return make


@pytest.fixture
def their_outputs(torch, batch):
    source, target, source_mask, target_mask = (torch.tensor(x).long() for x in batch)

    def run(model):
        if model.config.is_encoder_decoder:
            logits = model(
                input_ids=source,
                attention_mask=source_mask,
                decoder_input_ids=target,
                decoder_attention_mask=target_mask,
            ).logits
            return logits.numpy()[batch[3]]
        result = model(input_ids=source, attention_mask=source_mask)[0].numpy()
        return result if result.ndim == 2 else result[batch[2]]

    return run
