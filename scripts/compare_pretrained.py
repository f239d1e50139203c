"""Compares a pretrained model in jaxformer and in transformers, both in float32.

    python scripts/compare_pretrained.py facebook/bart-large-cnn

Needs the parity extra. Exits 1 unless the outputs agree within 1e-3 of their scale, and the
token ids and the greedy tokens are the same.
"""

import argparse
import json
import sys

import jax
import numpy as np
import torch
import transformers

import jaxformer as jf
from jaxformer import hub

TOLERANCE = 1e-3
NEW_TOKENS = 16
TEXTS = [
    "translate English to German: The museum opens at nine, but the café stays closed until noon.",
    "It rained for 3 days,  and the river rose",
]
MESSAGES = [{"role": "user", "content": "Name a prime number."}]
AUTO = {
    jf.LanguageModel: transformers.AutoModelForCausalLM,
    jf.Seq2Seq: transformers.AutoModelForSeq2SeqLM,
    jf.Classifier: transformers.AutoModelForSequenceClassification,
    jf.Encoder: transformers.AutoModel,
}


def pad(rows, value):
    """Rows of unequal length as ids [batch, length] and their mask."""
    mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    tokens = np.full(mask.shape, value, np.int32)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def their_greedy(theirs, row, tokenizer):
    """Greedy tokens, without the penalties and lengths that a checkpoint may suggest."""
    own = theirs.generation_config
    kept = ("eos_token_id", "decoder_start_token_id", "forced_bos_token_id", "bad_words_ids")
    theirs.generation_config = transformers.GenerationConfig(
        pad_token_id=tokenizer.pad_id, **{key: getattr(own, key, None) for key in kept}
    )
    tokens = torch.tensor([row])
    seq2seq = theirs.config.is_encoder_decoder
    forced = len(tokenizer.forced_ids) if seq2seq else 0
    output = theirs.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=NEW_TOKENS + forced
    )
    return output[0, 1 + forced if seq2seq else len(row) :].tolist()


@torch.no_grad()
def compare(name):
    """How far apart the two libraries are on a padded batch, and whether their tokens agree."""
    runtime = jf.RuntimeConfig(precision="float32")
    model, variables, tokenizer, _ = hub.import_model(name, runtime)
    theirs = AUTO[type(model)].from_pretrained(name, dtype=torch.float32)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    rows = tokenizer.encode_batch(TEXTS)
    same = {"token_ids": rows == their_tokenizer(TEXTS).input_ids}
    if their_tokenizer.chat_template:
        chat = their_tokenizer.apply_chat_template(
            MESSAGES, tokenize=False, add_generation_prompt=True
        )
        same["chat_template"] = tokenizer.apply_chat_template(MESSAGES) == chat

    tokens, mask = pad(rows, tokenizer.pad_id)
    inputs, real, start = {"input_ids": tokens, "attention_mask": mask}, mask, []
    arguments = (tokens, mask)
    if isinstance(model, jf.Seq2Seq):
        start = [tokenizer.start_id, *tokenizer.forced_ids]
        target, real = pad([start + row[1:] for row in rows], tokenizer.pad_id)
        inputs |= {"decoder_input_ids": target, "decoder_attention_mask": real}
        arguments = (tokens, target, mask, real)
    ours = np.asarray(jax.jit(model.apply)(variables, *arguments))
    expected = theirs(**{key: torch.tensor(x).long() for key, x in inputs.items()})[0].numpy()
    if ours.ndim == 3:
        ours, expected = ours[real], expected[real]
    difference, scale = float(np.abs(ours - expected).max()), float(np.abs(expected).max())

    if isinstance(model, jf.LanguageModel | jf.Seq2Seq):
        generated = jf.generate(
            model,
            variables,
            tokens,
            mask,
            max_new_tokens=NEW_TOKENS,
            start_ids=start,
            stop_ids=tokenizer.stop_ids,
            banned_ids=tokenizer.banned_ids,
        ).tokens.tolist()
        wanted = [their_greedy(theirs, row, tokenizer) for row in rows]
        same["greedy_tokens"] = all(
            got[: len(want)] == want for got, want in zip(generated, wanted, strict=True)
        )
    return {"difference": difference, "scale": scale, "relative": difference / scale, "same": same}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", help="a hub name or a folder")
    name = parser.parse_args().name
    with jax.default_matmul_precision("highest"):
        result = compare(name)
    print(json.dumps({"model": name, **result}))
    return 0 if result["relative"] <= TOLERANCE and all(result["same"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
