"""Renders a tokenizer's chat template. It comes with a model, so it runs in a sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxformer.errors import InputError

# These tags mark the assistant's words for training, and leave the text as it is.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


# For a tokenizer that has no template of its own.
PLAIN = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:{{ '\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% if not loop.last or add_generation_prompt %}{{ '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)


def render(
    template: str, messages: Sequence[Mapping[str, Any]], tokens: Mapping[str, str], reply: bool
) -> str:
    """The conversation as text. With `reply`, it ends where the assistant is to go on."""
    try:
        return _compiled(template).render(
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=reply,
            raise_exception=_refuse,
            strftime_now=datetime.datetime.now().strftime,
            **tokens,
        )
    except TemplateError as error:
        raise InputError(f"The tokenizer's chat template failed: {error}") from None


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", template))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML.


def _refuse(message: str) -> None:
    raise TemplateError(message)
