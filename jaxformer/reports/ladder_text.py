"""The words and formatted numbers of a ladder: its sentences, multipliers and predictions."""

from typing import Any

from jaxformer.reports import study_text
from jaxformer.reports.study_text import MISSING, Results, abbreviate

Columns = dict[str, list[str]]
Gain = dict[str, Any]

_EXTRAPOLATED = "*"


def sizes(results: Results) -> list[Results]:
    """Each size that has a run, as the results of a study of that size alone."""
    own = [size for size in results["sizes"] if any(row["seeds"] for row in size["variants"])]
    whole = {"name": results["name"], "sizes": []}
    return [results | size | whole | {"size": size["name"]} for size in own] or [results]


def size_heading(size: Results) -> str:
    """A size's name and its baseline's scale."""
    first, model = size["variants"][0], size["base"]["model"]
    return (
        f"Size {size['size']}: width {model['width']}, depth {model['layers']}, "
        f"{first['steps']:,} steps, {abbreviate(first['train_flops'])} FLOPs in the baseline"
    )


def sentences(results: Results) -> list[str]:
    """One plain sentence for each variant."""
    rows = {row["name"]: row for row in results["variants"]}
    return [_sentence(gain, study_text.warning(rows[gain["name"]])) for gain in results["scaling"]]


def tables(results: Results) -> dict[str, Columns]:
    """By caption: the multipliers in FLOPs and in time, and the predictions of the largest size."""
    gains, found = results["scaling"], dict[str, Columns]()
    if not gains:
        return found
    names = {"Variant": [gain["name"] for gain in gains]}
    if study_text.has_controls(results):
        names["Against"] = [gain["against"] for gain in gains]
    trends = {"Trend": [gain["trend"] for gain in gains]}
    found["Compute multiplier"] = names | _multipliers(gains) | trends
    found["Multiplier in wall-clock time"] = names | _multipliers([gain["time"] for gain in gains])
    if rows := results["predictions"]:
        found[f"The size {rows[0]['size']}, predicted from the smaller ones"] = {
            "Variant": [row["name"] for row in rows],
            "Predicted": [study_text.score(results, row["predicted"]) for row in rows],
            "Measured": [study_text.score(results, row["actual"]) for row in rows],
            "Miss": [study_text.score(results, row["miss"], "+") for row in rows],
        }
    return found


def notes(results: Results) -> list[str]:
    """What a reader needs for those tables."""
    if not (gains := results["scaling"]):
        return []
    lines = [
        "A multiplier is the compute that the control needs to match a variant's score, over the "
        "compute that the variant used, so above 1 is a gain. Brackets hold 95% intervals over "
        "seeds, unadjusted. Trends allow for the number of variants."
    ]
    if any(gain["extrapolated"] or gain["time"]["extrapolated"] for gain in gains):
        lines.append(
            f"A figure marked {_EXTRAPOLATED} rests on extending the control's curve beyond the "
            "sizes that were trained. Its interval does not allow for that curve being wrong."
        )
    if len(gains[0]["sizes"]) < 3:
        lines.append(
            "Two sizes can show that a gain reverses. Any other trend needs three, and the curve "
            "between two is taken to be a power law with no floor."
        )
    elif not results["margin"]:
        lines.append("The trend `holds` is possible only with a margin, and this study has none.")
    lines += [f"{gain['name']}: {gain['note']}" for gain in gains if gain["note"]]
    return lines + [
        f"{gain['name']}, in time: {gain['time']['note']}"
        for gain in gains
        if gain["time"]["note"] not in (None, gain["note"])
    ]


def captions(results: Results) -> list[str]:
    """The captions of every size's table, each once. Only the last size gives its references."""
    *smaller, last = sizes(results)
    each = [last, *(size | {"references": {}} for size in smaller)]
    return list(dict.fromkeys(line for size in each for line in study_text.captions(size)))


def factor(value: float) -> str:
    """A multiplier to about three digits."""
    return (
        f"{value:.2f}" if 0.095 <= value < 10 else f"{value:.3g}" if value > 1 else f"{value:.2g}"
    )


def _multipliers(gains: list[Gain]) -> Columns:
    # A size may be called anything, so its column must not take another's name.
    columns = {
        f"At {size['name']}": [_cell(gain["sizes"][i]) for gain in gains]
        for i, size in enumerate(gains[0]["sizes"])
    }
    return columns | {"Overall": list(map(_cell, gains))}


def _cell(gain: Gain) -> str:
    if gain["multiplier"] is None:
        return MISSING
    interval = f" [{', '.join(map(factor, gain['interval']))}]" if gain["interval"] else ""
    return factor(gain["multiplier"]) + _EXTRAPOLATED * gain["extrapolated"] + interval


def _sentence(gain: Gain, warning: str) -> str:
    name, control = gain["name"] + (f" ({warning})" if warning else ""), gain["against"]
    if gain["multiplier"] is None:
        return f"{name} has no compute multiplier against {control}; the notes say why."
    doubts = ["no interval"]
    if gain["interval"]:
        doubts = ["95% interval {} to {}".format(*map(factor, gain["interval"]))]
    doubts += ["partly extrapolated"] * gain["extrapolated"]
    worth = (
        f"To match {name}, {control} needs {factor(gain['multiplier'])} times the compute "
        f"({', '.join(doubts)})"
    )
    first, last = gain["sizes"][0], gain["sizes"][-1]
    if gain["trend"] == "inconclusive":
        return f"{worth}, and these runs cannot tell how that changes with size."
    if gain["trend"] == "holds":
        return f"{worth}, and that holds from {first['name']} to {last['name']}."
    telling = last if gain["trend"] == "grows" else first
    return (
        f"{worth}, and this {'gain' if telling['multiplier'] > 1 else 'deficit'} {gain['trend']} "
        f"with size, from {factor(first['multiplier'])} at {first['name']} to "
        f"{factor(last['multiplier'])} at {last['name']}."
    )
