import json

import pytest

from jaxformer.reports import study_figures
from jaxformer.studies import planning
from jaxformer.studies.runner import Runner
from jaxformer.training import resume


@pytest.fixture(autouse=True, scope="module")
def no_figures():
    """Drawing takes longer than a tiny study does, and tests/reports/ covers it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(study_figures, "figures", lambda results: {})
        yield


@pytest.fixture
def pretend(monkeypatch):
    """Replaces training and checks by `score(config)`. Returns the (variant, seed) of each run."""

    def use(score, **result):
        ran = []

        def train(runner, variant, program, jobs):
            for job, folder in jobs:
                valid = dict.fromkeys(job.task.metrics, score(job.config)) | {"examples": 240}
                folder.path.mkdir(parents=True, exist_ok=True)
                resume.begin(folder, job)
                found = {"status": "finished", "step": job.config.train.steps, "valid": valid}
                found |= {"test": None, "parameters": 1, "tokens": round(variant.budget.tokens)}
                found |= {"seconds": variant.budget.flops / 1e9}
                found |= {"skipped_steps": 0, "hardware": {"platform": "cpu"}}
                (folder.path / "result.json").write_text(json.dumps(found | result))
                ran.append((variant.name, job.config.seed))

        monkeypatch.setattr(Runner, "_train", train)
        monkeypatch.setattr(planning, "quick_check", lambda model: [])
        return ran

    return use
