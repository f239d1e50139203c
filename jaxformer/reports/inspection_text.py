"""The text that an inspection's page, figures and summary share."""

import unicodedata

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from jaxformer.analysis.heads import MIN_QUERIES, Attention
from jaxformer.analysis.inspection import Findings

TITLES = {
    "encoder.attention": "Encoder self-attention",
    "decoder.attention": "Decoder self-attention",
    "decoder.cross_attention": "Cross-attention",
    "attention": "Attention",
    "cross_attention": "Cross-attention",
    "ffn": "Feed-forward",
}
_SIGNS = {"\n": "↵", "\t": "⇥"}
_STATES = {"uniform": "uniform", "absent": "with no attention map"}
_LISTED_HEADS = 4


def visible(token: str) -> str:
    """`token` with its invisible, control and text-direction characters made visible."""
    if not token.strip(" "):
        return "␣" * len(token) or "∅"
    return "".join(
        _SIGNS.get(c) or (ascii(c)[1:-1] if _hides(c) else c)  # As \x1b or \u202e.
        for c in token
    )


def _hides(character: str) -> bool:
    return character != " " and unicodedata.category(character) in ("Cc", "Cf", "Zl", "Zp", "Zs")


def depth_name(layer: int | None) -> str:
    """A row of the logit lens."""
    return "embedding" if layer is None else f"layer {layer}"


def stream_note(findings: Findings) -> str:
    """How to read the stream, where this model departs from adding updates to it."""
    config = findings.model.config
    if not config.residual:
        return "This model has no residual connections: each update replaces the stream."
    if config.norm_placement == "post" and config.norm != "none":
        return "This model is post-norm: a norm resets the stream's length after every update."
    return ""


def head_verdict(attention: Attention) -> str:
    """A sentence on the flagged heads, each named as layer.head."""
    if attention.flags is None:
        return f"Too few tokens to judge the heads: at least {MIN_QUERIES + 1} are needed."
    groups: dict[str, list[str]] = {}
    for flag in attention.flags:
        key = flag["key"]
        state = (
            _STATES[flag["flag"]]
            if key is None
            else f"stuck on token {key} {_quoted(attention.keys[key])}"
        )
        groups.setdefault(state, []).append(f"{flag['layer']}.{flag['head']}")
    parts = []
    for state, heads in groups.items():
        listed = ", ".join(heads[:_LISTED_HEADS] + ["..."] * (len(heads) > _LISTED_HEADS))
        parts.append(f"{len(heads)} {state} (layer.head {listed})")
    return f"Of {attention.entropy.size} heads, {'; '.join(parts) or 'none is uniform or stuck'}."


def summary(findings: Findings) -> RenderableType:
    """The chosen token's residual stream in the last stack, and the flagged heads."""
    tokens, found = findings.tokens, findings.stream_at()
    source, *targets = findings.streams.values()
    lines = [f"{visible(findings.name)}: {len(source.tokens)} tokens"]
    lines += [f"Target: {visible(target.text)}" for target in targets]
    lines.append(f"Token {findings.token}, {_quoted(tokens[findings.token])}:\n")

    table = Table(box=None, pad_edge=False)
    for title in ("Layer", "Stream", *(TITLES[name] for name in found["blocks"][0]["updates"])):
        table.add_column(title, justify="right")
    lens = findings.lens and findings.lens_at()
    if lens:
        table.add_column("Then predicts", overflow="fold")
    for block in found["blocks"]:
        cells = [str(block["layer"]), _length(block["stream"])]
        for name, length in block["updates"].items():
            share = block["shares"][name]
            cells.append(
                f"{_length(length)} " + ("" if share is None else f"({share:.0%})").rjust(6)
            )
        if lens:
            best = lens[block["layer"] + 1]["predictions"][0]
            cells.append(f"{best['probability']:4.0%} {_quoted(best['text'])}")
        table.add_row(*map(Text, cells))

    growth = "" if found["growth"] is None else f", {found['growth']:.3g} times its first length"
    notes = [
        f"\nThe stream ends at {_length(found['final'])}{growth}. {stream_note(findings)}".rstrip()
    ]
    if findings.attention:
        chosen = findings.attention[findings.attention_name()]
        row = chosen.weights[findings.layer, findings.head, findings.token]
        keys = [k for k in (-row).argsort(kind="stable")[:3] if row[k] > 0]
        read = ", ".join(f"{_quoted(chosen.keys[k])} ({row[k]:.0%})" for k in keys) or "nothing"
        notes.append(f"In layer {findings.layer}, head {findings.head} it reads {read}.")
    notes += [f"{TITLES[name]}: {head_verdict(a)}" for name, a in findings.attention.items()]
    return Group(Text("\n".join(lines)), table, Text("\n".join(notes)))


def _length(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:#.3g}"


def _quoted(token: str) -> str:
    return f'"{visible(token)}"'
