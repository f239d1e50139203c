import numpy as np
import pytest

from jaxformer.config import load_config, to_dict
from jaxformer.studies.plan import as_json
from jaxformer.studies.statistics import Rules
from jaxformer.studies.summary import RunRecord, VariantRuns, summarise

# One ruined variant beside differences up to 500 times smaller, as in a real ablation.
VARIANTS = {
    "full": (0.0, 1_924_536, {}),
    "one-head": (0.006, 1_924_536, {"model.heads": 1}),
    "no-positions": (0.063, 1_899_960, {"model.position": "none"}),
    "two-layers": (0.112, 1_034_808, {"model.layers": 2}),
    "no-feed-forward": (0.287, 739_512, {"model.ffn": "none"}),
    "no-residual": (3.140, 1_924_536, {"model.residual": False}),
}


@pytest.fixture
def make_results():
    """Builds a made-up study. `edits` maps a variant's position to the fields to replace."""

    def make(edits=None, seeds=3, count=6, grid=None, **study):
        random = np.random.default_rng(0)
        steps = np.arange(10, 1201, 10)
        variants = []
        for name, (difference, parameters, changes) in list(VARIANTS.items())[:count]:
            values = 2.371 + difference + random.normal(0, 0.006, seeds)
            curves = [
                0.69 * value + (5.7 - 0.69 * value) / (1 + steps / 40) + random.normal(0, 0.01, 120)
                for value in values
            ]
            fields = {
                "name": name,
                "changes": changes,
                "parameters": parameters,
                "flops_per_token": 6.0 * parameters,
                "kv_cache_bytes": 1536 * changes.get("model.layers", 4),
                "steps": 1200,
                "learning_rate": 0.003,
                "values": list(values),
                "curves": [list(zip(steps.tolist(), curve, strict=True)) for curve in curves],
                "skipped": [0] * seeds,
            } | (edits or {}).get(len(variants), {})
            measured = zip(*map(fields.pop, ("values", "curves", "skipped")), strict=False)
            runs = [
                RunRecord(i, value, parameters / 1e5, f"runs/{i}", 10**6, skips, curve, curve[::15])
                for i, (value, curve, skips) in enumerate(measured)
            ]
            variants.append(VariantRuns(**fields, runs=runs))
        defaults = {
            "name": "classic",
            "metric": "bits_per_character",
            "higher_is_better": False,
            "split": "valid",
            "seeds": list(range(seeds)),
            "tuning_seed": None,
            "max_seeds": None,
            "missing_runs": 0,
            "base": to_dict(load_config("lm-classic")),
            "command": "jaxformer ablate runs/classic/study.yaml --out runs/classic-again",
            "margin": 0.02,
            "equal": "steps",
            "size": None,
            **{key: [] for key in ("sizes", "scaling", "predictions")},
            "references": {"bigram": 3.4},
            "notes": [],
            "environment": {"jax": "0.10.2"},
        }
        study = defaults | study
        rules = Rules(False, study["margin"], max_seeds=study["max_seeds"])
        return as_json(study | summarise(variants, rules, study["seeds"], grid=grid))

    return make
