"""Compiled generation: pure functions on arrays, and a `Decoder` that batches lists of ids."""

from jaxformer.decoding.beam import Beams, beam_search
from jaxformer.decoding.decoder import Decoder, Hypothesis
from jaxformer.decoding.generation import Generation, generate
from jaxformer.decoding.text import translate_texts

__all__ = [
    "Beams",
    "Decoder",
    "Generation",
    "Hypothesis",
    "beam_search",
    "generate",
    "translate_texts",
]
