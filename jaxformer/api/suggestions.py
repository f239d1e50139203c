"""Applies the decoding settings that a checkpoint suggests, or says that they are not applied."""

import logging
from typing import Any

from jaxformer.hub.generation_config import GenerationConfig

logger = logging.getLogger(__name__)

_SAMPLING = ("temperature", "top_k", "top_p")
# These matter only where an output runs to its limit, so they alone are not worth a warning.
_MINOR = ("max_new_tokens", "forced_eos_token_id", "early_stopping")


class Suggestions:
    """A checkpoint's generation config. It gives each warning once."""

    def __init__(self, config: GenerationConfig | None = None) -> None:
        self.config = config or GenerationConfig()
        self._said: set[str] = set()

    def settle(
        self, given: dict[str, Any], usual: dict[str, Any], apply: bool | None
    ) -> dict[str, Any]:
        """Each setting: as `given` unless that is None, as suggested if `apply`, or else `usual`.

        With `apply` None, a warning names the suggestions that would have changed something.
        """
        chosen = {name: value for name, value in given.items() if value is not None}
        suggested = {k: v for k, v in self.config.settings.items() if k not in chosen}
        # Beam search does not sample, so choosing one rules out a suggestion of the other.
        if chosen.get("beam_size", 1) > 1:
            suggested = {k: v for k, v in suggested.items() if k not in _SAMPLING}
        elif chosen.get("temperature") or chosen.get("top_k") or chosen.get("top_p", 1) != 1:
            suggested.pop("beam_size", None)
        if "beam_size" not in given:  # A stream does not search.
            suggested.pop("length_penalty", None)
        possible = {name: value for name, value in suggested.items() if name in given}
        impossible = {
            k: v for k, v in suggested.items() if k not in given
        } | self.config.unsupported
        defaults = dict.fromkeys(given) | usual
        if apply:
            if impossible:
                self._warn(f"These suggested settings cannot be applied: {_listed(impossible)}.")
            # Where a generation config is silent, transformers decodes greedily.
            samples = any(name in chosen for name in _SAMPLING)
            greedy = {"beam_size": 1, "temperature": None if samples else 0.0}
            return defaults | {k: v for k, v in greedy.items() if k in given} | possible | chosen
        differing = {k: v for k, v in possible.items() if v != defaults[k]}
        if apply is None and (differing | impossible).keys() - _MINOR:
            flag = "--generation-config (in Python, generation_config=True)"
            switch = f" To use {_listed(differing)}, pass {flag}."
            rest = f" {_listed(impossible)} cannot be applied here."
            self._warn(
                "This model's generation config suggests settings that are not applied."
                + switch * bool(differing)
                + rest * bool(impossible)
            )
        return defaults | chosen

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s", message)


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
