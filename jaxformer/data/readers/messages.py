"""Turns a table's row into a conversation: a list of {"role": ..., "content": ...} messages."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxformer.errors import InputError

# A row's prompt and answer are made of these columns, in this order.
PROMPTS = ("system", "instruction", "context", "prompt", "problem", "question", "query", "input")
ANSWERS = ("solution", "answer", "response", "completion", "output")
MESSAGES = ("messages", "conversation", "conversations")

# ShareGPT's names for the speakers.
_ROLES = {"human": "user", "gpt": "assistant"}


def conversation_columns(names: Sequence[str]) -> list[str]:
    """Those of a table's plain column names that make up a conversation, if any do."""
    messages, prompts, answers = (
        [name for name in kind if name in names] for kind in (MESSAGES, PROMPTS, ANSWERS)
    )
    if messages:
        return ["system"] * ("system" in names) + messages[:1]
    return [*prompts, *answers] if prompts and answers else []


def as_conversation(cells: Mapping[str, Any], where: str) -> str:
    """The messages in a row's cells as JSON, or nothing if none is an answer.

    cells: by plain column name, a text or a list of messages.
    """
    messages: list[dict[str, Any]] = []
    joinable = False
    for name, cell in cells.items():
        if name in MESSAGES and isinstance(cell, str) and cell:  # As a CSV file holds them.
            try:
                cell = json.loads(cell)
            except (ValueError, RecursionError):
                cell = None
            if not isinstance(cell, list):
                raise InputError(
                    f"{where}: {name!r} is not a JSON list of messages. To read it as plain text, "
                    f"set data.text_column={name}."
                )
        role = "system" if name == "system" else "assistant" if name in ANSWERS else "user"
        if isinstance(cell, list):
            messages += [_message(each, name, where) for each in cell]
            joinable = False
        elif cell and joinable and messages[-1]["role"] == role:
            messages[-1]["content"] += f"\n{cell}"
        elif cell:
            messages.append({"role": role, "content": cell})
            joinable = True
    answered = any(m["role"] == "assistant" and m["content"].strip() for m in messages[1:])
    return json.dumps(messages, ensure_ascii=False) if answered else ""


def _message(given: Any, column: str, where: str) -> dict[str, Any]:
    fields = given if isinstance(given, dict) else {}
    role, content = (
        fields.get("role", fields.get("from")),
        fields.get("content", fields.get("value")),
    )
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if fields.get("tool_calls") or fields.get("function_call"):
        raise InputError(
            f"{where}: a message in {column!r} calls a tool, and only text is read. Write the call "
            "into its content."
        )
    if not (isinstance(role, str) and isinstance(content, str)):
        raise InputError(
            f"{where}: {column!r} holds {given!r:.60}, where a message belongs. Write each as "
            '{"role": "user", "content": "some text"}, or name a column in data.text_column.'
        )
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": content}
