import dataclasses

import numpy as np
import pytest

from jaxformer.studies.summary import VariantRuns, summarise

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

    def make(edits=None, seeds=3, count=6, **study):
        random = np.random.default_rng(0)
        steps = np.arange(10, 1201, 10)
        variants = []
        for name, (difference, parameters, changes) in list(VARIANTS.items())[:count]:
            values = 2.371 + difference + random.normal(0, 0.006, seeds)
            curves = [
                0.69 * value + (5.7 - 0.69 * value) / (1 + steps / 40) + random.normal(0, 0.01, 120)
                for value in values
            ]
            variant = VariantRuns(
                name=name,
                changes=changes,
                parameters=parameters,
                flops_per_token=6.0 * parameters,
                kv_cache_bytes=1536 * changes.get("model.layers", 4),
                values=list(values),
                seconds=[parameters / 1e5] * seeds,
                curves=[list(zip(steps, curve, strict=True)) for curve in curves],
                learning_rate=0.003,
                sweep=None,
                failed_checks=[],
            )
            variants.append(dataclasses.replace(variant, **(edits or {}).get(len(variants), {})))
        defaults = {
            "name": "classic",
            "metric": "bits_per_character",
            "higher_is_better": False,
            "split": "valid",
            "seeds": list(range(seeds)),
            "tuning_seed": None,
            "margin": 0.02,
            "references": {"bigram": 3.4},
            "notes": [],
            "environment": {"jax": "0.10.2"},
        }
        return summarise(variants, **defaults | study)

    return make
