"""The checks that need only a function's outputs. Each changes what should not matter."""

import dataclasses
import itertools
import math

import numpy as np

from jaxformer.analysis.checks.probe import Change, Probe, Run, distance, largest
from jaxformer.analysis.checks.report import Finding, failed, not_checked, passed

CONSTANT = (
    "The output does not depend on the tokens, so any comparison would pass. If weights start at "
    "zero, randomise them first."
)
_CAUSALITY_CALLS = 32


def check_outputs(probe: Probe, causal: bool, *, one_shape: bool = False) -> list[Finding]:
    """Every check that applies. `one_shape` leaves out what would compile a second time."""
    compared = ["causality" if causal else "order", "padding", "batch"]
    again = probe.run(probe.tokens, probe.everything)
    noise = float(distance(probe.first, again).max())
    if noise > 1e-5 * probe.peak:
        evidence = f"Two calls with the same input differ by up to {noise:.2g}."
        reason = "The outputs are random, which would hide any other change."
        skipped = [not_checked(name, reason) for name in compared]
        return [failed("determinism", evidence), finite(probe), *skipped]

    probe.compile()
    numbers = finite(probe)
    if probe.spread <= 1e-7 * probe.peak:
        reason = CONSTANT if np.isfinite(probe.first).any() else "No output is finite."
        findings = [not_checked(name, reason) for name in [*compared, "determinism", "finite"]]
        return [*findings, numbers] if numbers.status == "failed" else findings

    rows = batch(probe)
    # If rows affect each other, treating them all alike keeps that fault out of the other checks.
    alike = rows.status != "passed"
    repeats = determinism(probe, alike)
    # Flax's attention dropout gives every row the same mask, so only the program shows it.
    if repeats.status == "passed" and not one_shape and probe.flips_coins():
        repeats = failed("determinism", "The outputs depend on a random mask with a fixed key.")
    shorten = not (one_shape or causal or repeats.status == "failed")
    sequence = causality(probe, alike) if causal else order(probe)
    if repeats.status == "failed" and sequence.status == "passed" and not causal:
        sequence = not_checked("order", "Noise that varies by position looks like word order.")
    return [sequence, padding(probe, alike, shorten), rows, numbers, repeats]


def causality(probe: Probe, alike: bool = False) -> Finding:
    """Changes the tokens from each position on, and watches the outputs before it."""
    rows, length = probe.tokens.shape
    calls = max(min(length - 1, _CAUSALITY_CALLS), math.ceil((length - 1) / rows))
    starts = np.resize(np.arange(1, length), (rows, calls)).T
    if alike:
        starts = np.repeat(np.arange(1, length)[:, None], rows, axis=1)

    def experiment(run: Run) -> tuple[float, str]:
        before, worst = run(probe.tokens, probe.everything), (0.0, "")
        for seed, start in enumerate(starts):
            future = np.arange(length) >= start[:, None]
            after = run(probe.other_tokens(future, seed), probe.everything)
            size, row, position = largest(before, after, ~future)
            where = f"Changing the tokens from position {start[row]} on moved position {position}"
            worst = max(worst, (size, where))
        return worst

    clean = f"None of {length} positions depends on a later token."
    if not _mixes_tokens(probe):
        clean += " Nor on an earlier one: if weights start at zero, randomise them and check again."
    return _verdict("causality", probe.measure(experiment), clean)


def padding(probe: Probe, alike: bool, shorten: bool) -> Finding:
    """Changes the tokens under the padding, which leaves every real token in its position."""
    masks = _masks(probe, alike)
    if probe.pooled:  # Pooling often reads the first token, or the last by counting the mask.
        masks = {"right": masks["right"]}
    sound = True

    def experiment(run: Run, side: str) -> tuple[float, str]:
        nonlocal sound
        mask = masks[side]
        before = run(probe.tokens, mask)
        sound &= bool(np.isfinite(before if probe.pooled else before[mask]).any(-1).all())
        size, _, position = largest(before, run(probe.other_tokens(~mask), mask), mask)
        moved = "the output" if probe.pooled else f"the real position {position}"
        return size, f"Changing the tokens under {side} padding moved {moved}"

    clean = f"Real outputs do not depend on padding ({', '.join(masks)})."
    for side in masks:
        change = probe.measure(lambda run, side=side: experiment(run, side))  # type: ignore[misc]
        finding = _verdict("padding", change, clean)
        if finding.status == "failed" and side != "right":
            evidence = f"{finding.evidence} Right padding alone does not show it."
            return dataclasses.replace(finding, evidence=evidence)
        if finding.status != "passed":
            return finding
    if not sound:
        return not_checked("padding", "With padding, some real outputs are not finite.")
    return _amount_of_padding(probe, clean) if shorten else finding


def _amount_of_padding(probe: Probe, clean: str) -> Finding:
    """Padding that was zeroed but not hidden has no content, yet still dilutes every mean."""
    kept = probe.length // 2
    mask = probe.everything & (np.arange(probe.length) < kept)
    short = probe.tokens[:, :kept], mask[:, :kept]
    try:
        probe.run(*short)
    except Exception:  # A function that takes only one length always sees the same padding.
        return passed("padding", clean)

    def experiment(run: Run) -> tuple[float, str]:
        size = distance(run(probe.tokens, mask)[:, :kept], run(*short)).max()
        return float(size), f"Padding {kept} tokens to {probe.length} moved a real output"

    return _verdict("padding", probe.measure(experiment, ignore=1e-4), clean)


def batch(probe: Probe) -> Finding:
    """Changes the tokens and masks of half of the rows, until every pair has been split."""
    padded = _masks(probe, alike=False)["right"]
    halves = itertools.product(range((probe.rows - 1).bit_length()), (0, 1))
    changed = [(np.arange(probe.rows)[:, None] >> bit) % 2 == side for bit, side in halves]

    def experiment(run: Run) -> tuple[float, str]:
        before, worst = run(probe.tokens, probe.everything), (0.0, "")
        for seed, others in enumerate(changed):
            after = run(probe.other_tokens(others, seed), padded | ~others)
            size, row, _ = largest(before, after, probe.everything & ~others)
            worst = max(worst, (size, f"Changing other rows moved row {row}"))
        return worst

    return _verdict("batch", probe.measure(experiment), "No row depends on another.")


def order(probe: Probe) -> Finding:
    """Shuffles the tokens. Without positions, the outputs are merely shuffled with them."""
    # The ends stay, since pooling may read one of them.
    inner = np.random.default_rng(2).permutation(np.arange(1, probe.length - 1))
    shuffle = np.arange(probe.length)
    shuffle[inner] = np.roll(inner, 1)

    def experiment(run: Run) -> tuple[float, str]:
        before = run(probe.tokens, probe.everything)
        after = run(probe.tokens[:, shuffle], probe.everything)
        return float(distance(before if probe.pooled else before[:, shuffle], after).max()), ""

    change = probe.measure(experiment)
    if change.real is None:
        return not_checked("order", "Shuffling the tokens changes no more than rounding might.")
    if change.real:
        return passed("order", f"Shuffling the tokens moves the outputs {_by(change)}.")
    effect = "left the output as it was" if probe.pooled else "only shuffled the outputs with them"
    return failed("order", f"Shuffling the tokens {effect}.")


def finite(probe: Probe) -> Finding:
    """Looks at padded positions too: a NaN there reaches the gradients through 0 * NaN."""
    masks = {f"{side} padding": mask for side, mask in _masks(probe, alike=False).items()}
    empty = probe.everything & (np.arange(probe.rows) > 0)[:, None]
    cases = {"no padding": probe.everything, **masks, "a row that is all padding": empty}
    for case, mask in cases.items():
        output = probe.run(probe.tokens, mask)
        if bad := np.count_nonzero(~np.isfinite(output)):
            kind = "NaN" if np.isnan(output).any() else "infinite"
            return failed("finite", f"With {case}, {bad:,} of {output.size:,} outputs are {kind}.")
    return passed("finite", "No NaN or infinity, even in a row that is all padding.")


def determinism(probe: Probe, alike: bool) -> Finding:
    """Dropout with a fixed key repeats from call to call, but not from row to row."""
    if alike:
        return passed("determinism", "Two calls with the same input agree.")

    def experiment(run: Run) -> tuple[float, str]:
        output = run(np.repeat(probe.tokens[:1], probe.rows, axis=0), probe.everything)
        return float(distance(output, output[:1]).max()), ""

    change = probe.measure(experiment, ignore=1e-5)
    if not change.real:
        return passed("determinism", "Two calls agree, and so do copies of a row in one batch.")
    cause = "Dropout is on with a fixed key, or positions are added along the batch axis."
    return failed("determinism", f"Copies of a row in one batch differ {_by(change)}.", cause)


def _masks(probe: Probe, alike: bool) -> dict[str, np.ndarray]:
    """Rows with different amounts of padding, and at least one real token."""
    amounts = np.linspace(1, probe.length - 2, probe.rows).astype(int)[:, None]
    if alike:
        amounts[:] = probe.length // 2
    slots = np.arange(probe.length)
    start = (probe.length - amounts) // 2
    return {
        "right": slots < probe.length - amounts,
        "left": slots >= amounts,
        "inner": (slots < start) | (slots >= start + amounts),
    }


def _mixes_tokens(probe: Probe) -> bool:
    even = probe.everything & (np.arange(probe.length) % 2 == 0)
    outputs = (probe.run(t, probe.everything) for t in (probe.tokens, probe.other_tokens(even)))
    return largest(next(outputs), next(outputs), ~even)[0] > 0


def _verdict(name: str, change: Change, clean: str) -> Finding:
    if change.real is None:
        doubt = "That may be 16-bit rounding; check again in float32."
        return not_checked(name, f"{change.where} {_by(change)}. {doubt}")
    return failed(name, f"{change.where} {_by(change)}.") if change.real else passed(name, clean)


def _by(change: Change) -> str:
    return f"by {change.size:.2g} times the effect of changing every token"
