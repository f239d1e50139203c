"""Marian, as in the OPUS-MT translators: the 2017 design, under BART's names."""

import dataclasses
from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import bart
from jaxformer.hub.family import Json
from jaxformer.models import Seq2Seq


def read(settings: Json, stored: Container[str] | None) -> Json:
    shared = settings["share_encoder_decoder_embeddings"]
    target_size = settings["decoder_vocab_size"] or settings["vocab_size"]
    return bart.read(settings, stored) | {
        "position": "sinusoidal",
        "sinusoid_layout": "halves",
        "embedding_norm": False,
        "decoder_vocab_size": None if shared else target_size,
    }


def write(config: ModelConfig) -> Json:
    return bart.write(config) | {
        "share_encoder_decoder_embeddings": config.decoder_vocab_size is None,
        "decoder_vocab_size": config.for_decoder().vocab_size,
    }


FAMILY = dataclasses.replace(
    bart.FAMILY,
    model_type="marian",
    title="Marian",
    architectures={"MarianMTModel": Seq2Seq, "MarianModel": Seq2Seq},
    defaults=bart.FAMILY.defaults
    | {"vocab_size": 58101, "decoder_vocab_size": None, "share_encoder_decoder_embeddings": True},
    fixed=bart.FAMILY.fixed | {"normalize_embedding": False, "static_position_embeddings": True},
    read=read,
    write=write,
)
