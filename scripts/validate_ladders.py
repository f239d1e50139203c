"""Tries ladders and muP on cases whose answers are known, and writes one JSON file for each part.

simulated: power laws with known multipliers and seed noise.
known: real runs of a twin of the baseline, and of a variant that wastes FLOPs.
flip: one head against six, after a short and a long training.
transfer: the best learning rate over an 8-fold range of widths, with and without muP.

The same command again resumes.
"""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

from jaxformer.cli.common import start

Json = dict[str, Any]
SHAKESPEARE = {"data.train": "shakespeare", "data.tokenizer": "char"}
WIDTHS = (16, 48, 128)
RATES = {"adamw": [2.0**-n for n in range(3, 10)], "muon": [2.0**-n for n in range(3, 8)]}


def simulated(out: Path, trials: int = 2000) -> Json:
    """The baseline's loss is 1.8 + 1.2 (compute / 1e10)^-0.3. No true multiplier has a trend."""
    import numpy as np

    from jaxformer.studies.scaling import Series, scaling
    from jaxformer.studies.statistics import Rules

    random, compute = np.random.default_rng(0), np.array([[1e10], [6e10], [4e11]])

    def series(multiplier: float, noise: float, seeds: int) -> Series:
        loss = 1.8 + 1.2 * (multiplier * compute / 1e10) ** -0.3
        flops = np.broadcast_to(compute, (3, seeds))
        return Series(loss + random.normal(0, noise, flops.shape), flops, flops)

    def covers(row: Json, truth: float) -> bool:
        return row["interval"] is not None and row["interval"][0] <= truth <= row["interval"][1]

    cases = []
    for truth, noise, seeds in ((1, 0.01, 3), (1.5, 0.01, 3), (0.5, 0.01, 3), (2, 0.02, 5)):
        pairs = ([(series(truth, noise, seeds), series(1, noise, seeds))] for _ in range(trials))
        rows = [scaling(pair, Rules(False))[0] for pair in pairs]
        cases.append(
            {"multiplier": truth, "noise": noise, "seeds": seeds}
            | {"covered": np.mean([covers(row, truth) for row in rows])}
            | {
                "each_size": np.mean(
                    [[covers(s, truth) for s in r["sizes"]] for r in rows], 0
                ).tolist()
            }
            | {"false_trends": np.mean([row["trend"] != "inconclusive" for row in rows])}
        )
    return {"trials": trials, "cases": cases}


def known(out: Path) -> Json:
    """`wasteful` also computes a wide feed-forward layer, and multiplies it by zero."""
    import flax.linen as nn
    from null_study import register_redrawn

    import jaxformer as jf
    from jaxformer.nn import FeedForward

    class Wasteful(nn.Module):
        config: jf.ModelConfig

        @nn.compact
        def __call__(self, x: Any, *, train: bool = False) -> Any:
            plain = self.config.replace(ffn="gelu")
            wide = plain.replace(ffn_width=8 * plain.width)
            return FeedForward(plain, name="draw_0")(x) + 0 * FeedForward(wide, name="waste")(x)

    register_redrawn()
    jf.register("ffn", "wasteful", Wasteful)
    model = {"width": 32, "layers": 1, "heads": 2, "max_len": 32, "ffn": "redrawn"}
    study = {
        "base": {"model": model, "train.batch_size": 8, "optimizer.learning_rate": 1e-2},
        "seeds": 5,
        "equal": "flops",
        "keep_weights": False,
        "sizes": {f"steps-{n}": {"train.steps": n} for n in (100, 250, 600, 1500)},
        "variants": {
            "plain": {},
            "twin": {"model.options.draw": 1},
            "wasteful": {"model.ffn": "wasteful"},
        },
    }
    results = jf.ablate(study, SHAKESPEARE, out=out)
    plain, _, wasteful = (row["flops_per_token"] for row in results["variants"])
    return {"useful_share": plain / wasteful} | _ladder(results)


def flip(out: Path) -> Json:
    """The quick study's model."""
    import jaxformer as jf
    from jaxformer.config.study import read_study

    study = {
        "base": read_study("quick").base,
        "seeds": 5,
        "keep_weights": False,
        "sizes": {"short": {"train.steps": 360}, "long": {"train.steps": 3600}},
        "variants": {"full": {}, "one-head": {"model.heads": 1}},
    }
    return _ladder(jf.ablate(study, SHAKESPEARE | {"train.checkpoint_every": 3600}, out=out))


def transfer(out: Path) -> Json:
    """At the base width muP changes nothing, so that width is trained once."""
    import jaxformer as jf

    variants: Json = {}
    for width in WIDTHS:
        variants[f"plain-{width}"] = own = {"model.width": width, "model.heads": width // 8}
        if width > WIDTHS[0]:
            variants[f"mup-{width}"] = own | {"model.base_width": WIDTHS[0]}
    found = {}
    for optimizer, rates in RATES.items():
        base = {"model": {"layers": 2, "max_len": 32, "position": "rope"}}
        base |= {"train": {"steps": 250, "batch_size": 8}, "optimizer": {"name": optimizer}}
        study = {"base": base, "seeds": 1, "learning_rates": rates, "variants": variants}
        results = jf.ablate(study | {"keep_weights": False}, SHAKESPEARE, out=out / optimizer)
        found[optimizer] = {
            row["name"]: {"best": row["learning_rate"], "sweep": row["sweep"]}
            for row in results["variants"]
        }
    return found


def _ladder(results: Json) -> Json:
    kept = ("name", "values", "difference", "interval", "verdict")
    sizes = {
        size["name"]: [{key: row[key] for key in kept} for row in size["variants"]]
        for size in results["sizes"]
    }
    return {"sizes": sizes, "scaling": results["scaling"], "predictions": results["predictions"]}


def main() -> None:
    parts = {part.__name__: part for part in (simulated, known, flip, transfer)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--out", type=Path, default=Path("runs/validation"))
    options = parser.parse_args()
    start(None, training=True)
    from jaxformer.distributed import cpu

    logging.getLogger("jaxformer").setLevel(logging.INFO)
    cpu.one_device_for_each_core()
    found = json.dumps(parts[options.part](options.out / options.part), indent=1)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / f"ladder-{options.part}.json").write_text(found + "\n")
    print(found)


if __name__ == "__main__":
    main()
