"""An inspection as one web page, with its numbers, styles and script inside it."""

import base64
import zlib
from typing import Any

import numpy as np

from jaxformer.analysis import heads
from jaxformer.analysis.inspection import Findings
from jaxformer.reports.inspection_text import TITLES, head_verdict, stream_note, visible

# The page knows each attention weight to four decimals.
STEPS = 10_000


def inspection_html(findings: Findings) -> str:
    """The page. It fetches nothing, and users' text reaches it only as text or as JSON."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxformer.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("inspection.html").render(
        name=visible(findings.name),
        streams=findings.streams,
        stream_note=stream_note(findings),
        has_attention=bool(findings.attention),
        has_lens=findings.lens is not None,
        decodes=findings.last_stack == "decoder",
        heads=heads,
        data=_data(findings),
    )


def _data(findings: Findings) -> dict[str, Any]:
    lens = findings.lens
    return {
        "steps": STEPS,
        "chosen": {"token": findings.token, "layer": findings.layer, "head": findings.head},
        "streams": [
            {
                "name": name,
                "tokens": [visible(token) for token in stream.tokens],
                "lengths": _rounded(stream.lengths),
                "updates": [
                    {"name": part, "title": TITLES[part], "lengths": _rounded(lengths)}
                    for part, lengths in stream.updates.items()
                ],
            }
            for name, stream in findings.streams.items()
        ],
        "attention": [
            {
                "title": TITLES[name],
                "stack": name.partition(".")[0],
                "cross": name.endswith("cross_attention"),
                "queries": [visible(token) for token in attention.queries],
                "keys": [visible(token) for token in attention.keys],
                "packed": [_packed(layer) for layer in attention.weights],
                "entropy": _rounded(attention.entropy),
                "maxEntropy": attention.max_entropy,
                "flags": {f"{f['layer']}.{f['head']}": f["flag"] for f in attention.flags or ()},
                "verdict": head_verdict(attention),
            }
            for name, attention in findings.attention.items()
        ],
        "lens": lens
        and {
            "ids": lens.ids.tolist(),
            "probabilities": _rounded(lens.probabilities),
            "names": {i: visible(name) for i, name in lens.names.items()},
        },
    }


def _rounded(values: np.ndarray) -> Any:
    return np.vectorize(lambda value: float(f"{value:.5g}"))(values).tolist()


def _packed(weights: np.ndarray) -> str:
    """Compressed 16-bit codes: 0 for a weight of exactly 0, else 1 + the quantised weight."""
    # Signed, since a registered attention may subtract.
    codes = np.rint(weights * STEPS) + np.sign(weights)
    planes = codes.clip(-32767, 32767).astype("<i2").reshape(-1, 1).view(np.uint8).T
    # All low bytes and then all high bytes, which are mostly 0 and so shrink to little.
    return base64.b64encode(zlib.compress(planes.tobytes(), 3)).decode()
