"""A folder's tokenizer gives exactly the ids that transformers gives, or it is refused."""

import functools
import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jaxformer.data import Tokenizer
from jaxformer.errors import InputError

TEXT = "In 2024 I'LL pay 12345 (cafe\u0301!)\n\n  Größe: 猫, isn't it?\t"
TEXTS = [TEXT, " a leading space", "ends ", "<s>in</s> <mask> <|endoftext|>pay [MASK] <new>it <X>"]


@functools.cache
def trained(kind):
    """A tokenizer.json whose own rules are plain, so that those of a class must replace them."""
    if kind == "wordpiece":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        trainer = trainers.WordPieceTrainer(special_tokens=special, show_progress=False)
    elif kind == "bytes":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            special_tokens=["<s>", "<pad>", "</s>", "<|endoftext|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
    elif kind == "pieces":
        backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=special, show_progress=False)
    else:
        backend = tokenizers.Tokenizer(models.Unigram())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(
            special_tokens=["<pad>", "</s>", "<unk>"], unk_token="<unk>", show_progress=False
        )
    backend.train_from_iterator([TEXT, TEXT.lower()], trainer)
    return backend


def folder(path, kind, whole, **files):
    if whole:
        trained(kind).save(str(path / "tokenizer.json"))
    else:
        trained(kind).model.save(str(path))
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return path


def named(name, **settings):
    return {"tokenizer_config": {"tokenizer_class": name, **settings}}


NEW = {"content": "<new>", "special": False, "lstrip": True, "normalized": False}
FOLDERS = {
    "qwen2": ("bytes", named("Qwen2Tokenizer")),
    "qwen2 by model type": ("bytes", {"config": {"model_type": "qwen2"}}),
    "gpt2": ("bytes", {"config": {"model_type": "gpt2"}}),
    "gpt2 with a space": ("bytes", named("GPT2TokenizerFast", add_prefix_space=True)),
    "opt": ("bytes", named("GPT2Tokenizer", add_bos_token=True, bos_token="</s>")),
    "neox": ("bytes", named("GPTNeoXTokenizer")),
    "bart": ("bytes", named("BartTokenizer")),
    "added tokens": ("bytes", named("GPT2Tokenizer", added_tokens_decoder={"900": NEW})),
    "older added tokens": (
        "bytes",
        named("RobertaTokenizer")
        | {"special_tokens_map": {"additional_special_tokens": ["<X>"], "pad_token": "<new>"}},
    ),
    "uncased": ("wordpiece", named("BertTokenizer")),
    "cased": ("wordpiece", named("DistilBertTokenizer", do_lower_case=False, strip_accents=True)),
}
NEED_THE_JSON = {
    "llama": ("pieces", named("LlamaTokenizer")),
    "legacy llama": ("pieces", named("LlamaTokenizerFast", legacy=True)),
    "mistral": ("pieces", named("LlamaTokenizer") | {"config": {"model_type": "mistral"}}),
    "llama with bytes": ("bytes", named("LlamaTokenizer")),
    "gemma": ("pieces", named("GemmaTokenizer")),
    "t5": ("unigram", named("T5Tokenizer", extra_ids=0)),
    "plain": ("bytes", named("PreTrainedTokenizerFast", pad_token="<X>", add_eos_token=True)),
}
CASES = [(name, whole) for name in FOLDERS for whole in (False, True)]


@pytest.mark.parity
@pytest.mark.parametrize(("name", "whole"), CASES + [(name, True) for name in NEED_THE_JSON])
def test_the_ids_are_those_of_transformers(name, whole, tmp_path):
    from transformers import AutoTokenizer

    kind, files = (FOLDERS | NEED_THE_JSON)[name]
    folder(tmp_path, kind, whole, **files)
    ours, theirs = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode_batch(TEXTS) == theirs(TEXTS).input_ids
    ours.save(tmp_path / "saved")
    assert Tokenizer.load(tmp_path / "saved").fingerprint == ours.fingerprint


@pytest.mark.parity
def test_added_tokens_json(tmp_path):
    from transformers import AutoTokenizer

    size = trained("wordpiece").get_vocab_size()
    folder(tmp_path, "wordpiece", False, added_tokens={"<new>": size}, **named("BertTokenizer"))
    ids = Tokenizer.load(tmp_path).encode(TEXTS[-1])
    assert size in ids and ids == AutoTokenizer.from_pretrained(tmp_path)(TEXTS[-1]).input_ids


def test_qwen2_splits_digits_where_gpt2_does_not(tmp_path):
    for name, pieces in (("Qwen2Tokenizer", 6), ("GPT2Tokenizer", 1)):
        tokenizer = Tokenizer.load(folder(tmp_path, "bytes", False, **named(name)))
        assert len(tokenizer.encode(" 12345")) == pieces


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("wordpiece", named("BertJapaneseTokenizer")),
        ("bytes", named("CLIPTokenizer")),
        ("bytes", named("BertTokenizer")),
        ("bytes", {"config": {"model_type": "llama"}}),
    ],
)
def test_a_class_whose_rules_are_unknown_is_refused(kind, files, tmp_path):
    with pytest.raises(InputError, match="cannot be reproduced"):
        Tokenizer.load(folder(tmp_path, kind, False, **files))


def test_a_guess_is_reported(tmp_path, caplog):
    Tokenizer.load(folder(tmp_path, "bytes", False))
    assert "GPT-2's rules are used" in caplog.text
