"""Does a language model use the position that a linear probe finds? Remove it, and see."""

import functools
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from position_probe import TOKENS, r_squared, streams, windows
from scipy import stats

import jaxformer as jf

CONTROLS = 4


def remove_probe(
    model: jf.LanguageModel, params: Any, held_out: np.ndarray, length: int, seed: int
) -> dict[str, list[float]]:
    """For the stream after each layer, what removing the probe's direction does.

    held_out: token ids [tokens]. The probe is fitted to its first half and scored on its second.
    """
    random = np.random.default_rng(seed)
    fit, score = (
        windows(text, length + 1, TOKENS // length, random) for text in np.array_split(held_out, 2)
    )
    positions = np.tile(np.arange(length), len(fit))
    seen, unseen = (streams(model, params, rows[:, :-1])[1:] for rows in (fit, score))
    centres = seen.mean(axis=1, dtype=np.float64)

    def bits(layer: int, eraser: Any) -> float:
        maps = np.zeros((*centres.shape, centres.shape[1]), np.float32)
        maps[layer] = eraser
        parts = [_loss(model, params, rows, centres, maps) for rows in np.array_split(score, 8)]
        return float(np.sum(parts) / score[:, 1:].size / np.log(2))

    found, intact = defaultdict(list), bits(0, 0)
    for layer, centre in enumerate(centres):
        x, other = seen[layer] - centre, unseen[layer] - centre
        own, *controls = erasers(x, positions, random)
        found["R² before"].append(r_squared(x, positions, other, positions))
        found["R² after"].append(r_squared(x - x @ own, positions, other - other @ own, positions))
        found["variance removed"].append(float(np.square(x @ own).sum() / np.square(x).sum()))
        found["probe"].append(bits(layer, own) - intact)
        found["random"].append(float(np.mean([bits(layer, c) for c in controls])) - intact)
    return found


def erasers(x: np.ndarray, y: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """Matrices M, the probe's and then random ones, for which x - x @ M has lost one direction.

    x: centred, [tokens, width]. The first leaves no feature correlated with y [tokens], as LEACE
    does (Belrose et al. 2023, arXiv 2306.03819). The others remove the probe of a random target,
    scaled to change x by as much.
    """
    targets = np.column_stack([y - y.mean(), random.standard_normal((len(y), CONTROLS))])
    found = []
    for probe in np.linalg.lstsq(x, targets, rcond=1e-6)[0].T:
        reading = x @ probe
        found.append(np.outer(probe, x.T @ reading / (reading @ reading)))
    return [m * np.linalg.norm(x @ found[0]) / np.linalg.norm(x @ m) for m in found]


@functools.partial(jax.jit, static_argnums=0)
def _loss(model: Any, params: Any, rows: jax.Array, centres: Any, maps: Any) -> jax.Array:
    edit = {
        f"decoder.{n}.output": lambda x, n=n: x - (x - centres[n]) @ maps[n]
        for n in range(model.config.layers)
    }
    logits, _ = jf.trace(model, {"params": params}, rows[:, :-1], edit=edit, keep=[])
    return jf.cross_entropy(logits, rows[:, 1:], jax.numpy.ones(logits.shape[:2]))[0]


def summary(found: dict[str, list[list[float]]]) -> str:
    """A line for each layer, from values [seeds, layers]. Rises of the loss are in bits a token."""
    gaps = np.subtract(found["probe"], found["random"])
    halves = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
    return "\n".join(
        f"  after layer {layer + 1}: "
        + ", ".join(f"{name} {np.mean(values, 0)[layer]:.4f}" for name, values in found.items())
        + f", probe minus random {gap:+.4f} ({gap - half:+.4f} to {gap + half:+.4f})"
        for layer, (gap, half) in enumerate(zip(gaps.mean(0), halves, strict=True))
    )
