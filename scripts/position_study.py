"""Runs the `positions` study on two tokenizers at two lengths, and looks into what it trained.

Each setting is an ordinary study in a folder of its own, with `after.json` beside its results.
The same command again resumes. OUT/results.json gathers the settings, for draw_positions.py.
"""

import argparse
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxformer.cli.common import start

BPE = {"data.tokenizer": "bpe", "data.vocab_size": 1024}
LONG = {"model.max_len": 512, "train.batch_size": 3}  # As many tokens in a step as at 64.
MORE = {f"variants.{name}.model.position": name for name in ("sinusoidal", "alibi")}
SETTINGS = {"char-64": MORE, "char-512": LONG, "bpe-64": BPE, "bpe-512": BPE | LONG}
MULTIPLES = (2, 3, 4)


def runs_of(folder: Path, variant: dict[str, Any]) -> list[Path]:
    """The variant's run for each seed, at the learning rate that the study chose."""
    return [folder / path for path in variant["runs"]]


def past_training_length(runs: list[Path], trained: list[float]) -> dict[int, list[float]]:
    """Each seed's bits per character, by the length of the evaluation rows."""
    import jaxformer as jf
    from jaxformer.config import load_config

    length = load_config(runs[0] / "config.yaml").length

    def bits(run: Path, length: int) -> float:
        return jf.evaluate(run, {"data.max_len": length})["valid"]["bits_per_character"]

    return {length: trained} | {n * length: [bits(r, n * length) for r in runs] for n in MULTIPLES}


def probe_runs(runs: list[Path], experiment: Callable[..., Any]) -> dict[str, list[list[float]]]:
    """What `probe_model` or `remove_probe` measures, for each condition, seed and layer."""
    import jaxformer as jf
    from jaxformer.tasks import TASKS

    each = []
    for run in runs:
        loaded = jf.load(run, {"runtime.precision": "float32"})
        config, params = loaded.config, loaded.variables["params"]
        corpus = TASKS[config.task].prepare_data(config, tokenizer=loaded.tokenizer)
        held_out = corpus.splits["valid"].ids
        each.append(experiment(loaded.model, params, held_out, config.length, config.seed))
    return {condition: [seed[condition] for seed in each] for condition in each[0]}


def run_setting(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """One setting's study, its losses at longer lengths and its probes."""
    from position_probe import probe_model
    from position_removal import remove_probe, summary

    import jaxformer as jf

    study = jf.ablate("positions", overrides, out=folder)
    finished = {v["name"]: v for v in study["variants"] if v["mean"] is not None}
    if "no-positions" not in finished:
        raise SystemExit(f"no-positions diverged in {folder}. Lower optimizer.learning_rate.")
    runs = runs_of(folder, finished["no-positions"])
    found = {"study": study, "probes": probe_runs(runs, probe_model)}
    found["removal"] = probe_runs(runs, remove_probe)
    print(f"{folder.name}, without positions:\n{summary(found['removal'])}")
    if overrides.items() >= MORE.items():
        found["lengths"] = {
            name: past_training_length(runs_of(folder, variant), variant["values"])
            for name, variant in finished.items()
            if name != "learned"  # Its table has no rows past the training length.
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every study")
    parser.add_argument("--out", type=Path, default=Path("runs/positions"))
    parser.add_argument("--only", choices=SETTINGS, help="one setting, to run several at once")
    options = parser.parse_args()
    start(None, training=True)
    from jaxformer.config.files import parse_overrides
    from jaxformer.distributed import cpu

    logging.getLogger("jaxformer").setLevel(logging.INFO)
    cpu.one_device_for_each_core()
    for name in [options.only] if options.only else SETTINGS:
        found = run_setting(options.out / name, SETTINGS[name] | parse_overrides(options.overrides))
        (options.out / name / "after.json").write_text(json.dumps(found))
    done = {name: options.out / name / "after.json" for name in SETTINGS}
    results = {name: json.loads(path.read_bytes()) for name, path in done.items() if path.exists()}
    (options.out / "results.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
