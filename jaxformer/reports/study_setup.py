"""What a study trained, in words. Every report opens with this."""

from typing import Any

from jaxformer.config.variants import as_text
from jaxformer.reports.study_text import Results, abbreviate

_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}


def setup(results: Results) -> dict[str, str]:
    """The base run's data, model, training and optimizer. A variant's changes come on top."""
    base, first = results["base"], results["variants"][0]
    data, model, train, optimizer = (base[key] for key in ("data", "model", "train", "optimizer"))
    held_out = data[results["split"]]
    # These were measured on the baseline, which may itself change the base run.
    whose = " in the baseline" if first["changes"] else ""
    rates = [f"{trial['learning_rate']:g}" for trial in first["sweep"] or ()]
    facts: dict[str, list[Any]] = {
        "Data": [
            f"{_files(data['train'])} (task {base['task']})",
            held_out and f"scored on {_files(held_out)}",
            f"{data['tokenizer']} tokenizer with {model['vocab_size']:,} tokens",
        ],
        "Model": [
            _count(model["layers"], "layer"),
            f"width {model['width']}",
            _count(model["heads"], "head"),
            f"context {data['max_len'] or model['max_len']}",
            first["parameters"] and f"{first['parameters']:,} parameters{whose}",
            base["init_from"] and f"starting from {base['init_from']}",
        ],
        "Training": [
            f"{_count(train['steps'], 'step')} of "
            + (
                _count(train["batch_tokens"], "token")
                if train["batch_tokens"]
                else _count(train["batch_size"], "row")
            ),
            first["tokens"] and f"{abbreviate(first['tokens'])} tokens{whose}",
            first["train_flops"] and f"{abbreviate(first['train_flops'])} FLOPs",
        ],
        "Optimizer": [
            _OPTIMIZERS.get(optimizer["name"], optimizer["name"]),
            f"learning rate chosen from {', '.join(rates)}"
            if rates
            else f"learning rate {optimizer['learning_rate']:g}",
            f"{optimizer['schedule']} schedule",
            f"weight decay {optimizer['weight_decay']:g}",
        ],
    }
    found = {label: ", ".join(filter(None, parts)) for label, parts in facts.items()}
    if not results["sizes"]:
        return found
    at = f" at {results['size']}"
    found = {label + at * (label in ("Model", "Training")): fact for label, fact in found.items()}
    sizes = (
        f"{s['name']} ({s['variants'][0]['parameters']:,} parameters)" for s in results["sizes"]
    )
    return found | {"Sizes": ", ".join(sizes)}


def _files(source: Any) -> str:
    return " + ".join(map(as_text, source)) if isinstance(source, list) else as_text(source)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
