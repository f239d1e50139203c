"""A conversation's token ids, and which of them are the assistant's answers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxformer.data.tokenizers import chat
from jaxformer.data.tokenizers.tokenizer import Tokenizer
from jaxformer.data.tokenizers.vocabulary import code_points
from jaxformer.errors import InputError

Messages = Sequence[Mapping[str, Any]]

# Unicode keeps these code points for a program's own use, so no text holds them.
_ANSWER, _END = "\ufdd0", "\ufdd1"


class Encoded(NamedTuple):
    """ids, scored: [tokens]. answers: the text that the scored tokens stand for."""

    ids: np.ndarray
    scored: np.ndarray
    answers: list[str]


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, with the plain chat template if it has none of its own."""
    if tokenizer.chat_template:
        return tokenizer
    if tokenizer.eos_id is None or "eos_token" not in tokenizer.token_names():
        raise InputError(
            "This tokenizer has no chat template and no end token, so an answer could never stop. "
            "Name one as eos_token in its tokenizer_config.json."
        )
    opens = tokenizer.template[0] == [tokenizer.bos_id]
    return tokenizer.replace(chat_template="{{ bos_token }}" * opens + chat.PLAIN)


def prompt_ids(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """The conversation up to where the assistant is to reply."""
    return _encode(tokenizer, _render(tokenizer, messages, reply=True))[0].tolist()


def encode_conversation(tokenizer: Tokenizer, messages: Messages) -> Encoded:
    """The ids of transformers' `apply_chat_template`. Each answer and its end token are scored."""
    text = _render(tokenizer, messages)
    ids, offsets = _encode(tokenizer, text)
    scored, answers = np.zeros(len(ids), bool), []
    for turn, message in enumerate(messages):
        if message["role"] != "assistant" or not turn:
            continue
        # A template may trim or rewrite an answer, so see which part of the text depends on it.
        other = [*messages[:turn], {**message, "content": _ANSWER}, *messages[turn + 1 :]]
        marked = _render(tokenizer, other)
        start = _shared_start(text, marked)
        stop = len(text) - _shared_start(text[start:][::-1], marked[start:][::-1])
        if _ANSWER not in marked:
            continue
        scored |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        answer, after = text[start:stop], int(np.searchsorted(offsets[:, 0], stop))
        for at in range(after, len(ids)):
            if tokenizer.ends_a_turn(int(ids[at])):
                scored[after : at + 1], answer = True, text[start : offsets[at, 0]] + "\n"
                break
            if text[slice(*offsets[at])].strip():
                break
        answers.append(answer)
    return Encoded(ids, scored, answers)


def _render(tokenizer: Tokenizer, messages: Messages, reply: bool = False) -> str:
    if not tokenizer.chat_template:
        raise InputError("This tokenizer has no chat template. Give a plain prompt.")
    names = tokenizer.token_names()
    if tokenizer.backend.encode_special_tokens:  # It would spell the end token out.
        names["eos_token"] = _END
    return chat.render(tokenizer.chat_template, messages, names, reply)


def _encode(tokenizer: Tokenizer, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Ids [tokens], and the characters [tokens, 2] at which each starts and stops."""
    ids: list[Any] = []
    offsets, at = list[tuple[int, int]](), 0
    for part in text.split(_END):
        if at:
            ids.append(tokenizer.eos_id)
            offsets.append((at - 1, at))
        encoding = tokenizer.backend.encode(part, add_special_tokens=False)
        ids += encoding.ids
        offsets += [(at + start, at + stop) for start, stop in encoding.offsets]
        at += len(part) + 1
    return np.array(ids, np.int32), np.array(offsets, np.int64).reshape(-1, 2)


def _shared_start(first: str, second: str) -> int:
    """For how many characters two texts agree."""
    size = min(len(first), len(second))
    differ = code_points(first[:size]) != code_points(second[:size])
    return int(differ.argmax()) if differ.any() else size
