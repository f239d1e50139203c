"""Reads a tokenizer from the files of a Hugging Face folder."""

import json
import os
from typing import Any

import tokenizers
from etils import epath

from jaxformer.data import hub_files
from jaxformer.data.tokenizers import marian
from jaxformer.errors import InputError

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "config.json",
    "chat_template.jinja",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "source.spm",
)
# Our key in tokenizer_config.json. transformers' own keys cannot hold every id that we keep.
IDS_KEY = "jaxformer_ids"
# What special tokens are called when no file says.
USUAL_NAMES = {
    "pad": ("<pad>", "[PAD]"),
    "bos": ("<s>", "[CLS]", "<|begin_of_text|>", "<|endoftext|>"),
    "eos": ("</s>", "[SEP]", "<|end_of_text|>", "<|endoftext|>"),
    "unk": ("<unk>", "[UNK]"),
}


def read(source: str | os.PathLike[str]) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The pipeline in a file, folder or hub repository, and keywords for `Tokenizer`."""
    path = epath.Path(os.path.expanduser(source))
    if path.exists() and not path.is_dir():
        folder, file = path.parent, path
    elif path.suffix == ".json" or ("://" in str(source) and not path.exists()):
        raise InputError(f"There is no tokenizer at {source}. Check the path.")
    else:
        folder = path if path.exists() else epath.Path(hub_files.resolve(source, FILES))
        file = folder / "tokenizer.json"
    settings = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    try:
        if file.exists():
            backend = tokenizers.Tokenizer.from_str(file.read_bytes().decode("utf-8-sig"))
        else:
            backend = _from_vocabulary(folder, settings)
    except marian.UnsupportedError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(
            f"No tokenizer could be read from {source}: {error}. It needs a complete "
            "tokenizer.json, as transformers' `save_pretrained` writes."
        ) from None
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    ids = settings.get(IDS_KEY) or _special_ids(backend, folder, settings)
    return backend, {**ids, "chat_template": _chat_template(folder, settings)}


def _json(path: epath.Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold a JSON object. Restore it.")
    return values


def _from_vocabulary(folder: epath.Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """The pipelines of Marian, BERT, GPT-2 and BART, for folders without a tokenizer.json."""
    if (folder / "source.spm").exists():
        model, ids = (folder / "source.spm").read_bytes(), _json(folder / "vocab.json")
        return marian.build(model, ids, bool(settings.get("separate_vocabs")))
    if (folder / "vocab.txt").exists():
        wordpiece = tokenizers.BertWordPieceTokenizer(
            str(folder / "vocab.txt"),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
        return tokenizers.Tokenizer.from_str(wordpiece.to_str())
    if not ((folder / "vocab.json").exists() and (folder / "merges.txt").exists()):
        raise FileNotFoundError("it has no tokenizer.json, vocab.txt, or vocab.json and merges.txt")
    space = bool(settings.get("add_prefix_space"))
    bpe = tokenizers.ByteLevelBPETokenizer(
        str(folder / "vocab.json"), str(folder / "merges.txt"), add_prefix_space=space
    )
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    names = [name for names in USUAL_NAMES.values() for name in names] + ["<mask>"]
    backend.add_special_tokens([name for name in names if backend.token_to_id(name) is not None])
    for _, token in sorted(
        (int(i), t) for i, t in settings.get("added_tokens_decoder", {}).items()
    ):
        backend.add_tokens([tokenizers.AddedToken(**token)])
    bos, eos = backend.token_to_id("<s>"), backend.token_to_id("</s>")
    if bos is not None and eos is not None:
        backend.post_processor = tokenizers.processors.RobertaProcessing(
            ("</s>", eos), ("<s>", bos), add_prefix_space=space
        )
    return backend


def _special_ids(
    backend: tokenizers.Tokenizer, folder: epath.Path, settings: dict[str, Any]
) -> dict[str, Any]:
    model = _json(folder / "config.json") | _json(folder / "generation_config.json")

    def listed(value: Any) -> list[int]:
        values = value if isinstance(value, list) else [value]
        return [i for i in values if isinstance(i, int) and 0 <= i < backend.get_vocab_size()]

    ids: dict[str, Any] = {}
    for role in USUAL_NAMES:
        token = settings.get(f"{role}_token")
        name = token.get("content") if isinstance(token, dict) else token
        found = listed(name and backend.token_to_id(name)) or listed(model.get(f"{role}_token_id"))
        if found or f"{role}_token" in settings:
            ids[f"{role}_id"] = found[0] if found else None
    words = [word[0] for word in model.get("bad_words_ids") or [] if len(word) == 1]
    return ids | {
        "start_id": next(iter(listed(model.get("decoder_start_token_id"))), None),
        "stop_ids": listed(model.get("eos_token_id")),
        "forced_ids": listed(model.get("forced_bos_token_id")),
        "banned_ids": listed(words) + listed(model.get("suppress_tokens")),
    }


def _chat_template(folder: epath.Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_bytes().decode("utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {item["name"]: item["template"] for item in template}.get("default")
    return template
