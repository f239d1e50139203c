import json

import pytest


@pytest.fixture(scope="session")
def logged():
    """A run's metrics.jsonl, without the speeds, which no two runs share."""

    def read(folder):
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [{k: v for k, v in row.items() if k != "tokens_per_second"} for row in rows]

    return read
