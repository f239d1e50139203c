"""`--shard I/N`: one share of a study's runs, for jobs that share nothing but the folder.

A shard never waits for another, since a scheduler may well run them one after the other.
"""

import dataclasses
import logging
import re
from collections.abc import Callable

from jaxformer.errors import InputError
from jaxformer.studies.plan import Plan

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Shard:
    """Share `index` of `count`, from 0. The only share of 1 is the whole study."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """The shard that "I/N" names."""
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(text))
        if not found or not int(found[2]):
            raise InputError(f"--shard is {text!r}. Write I/N, as in 0/4 for the first of four.")
        index, count = int(found[1]), int(found[2])
        if index >= count:
            raise InputError(
                f"--shard is {text}, but shards count from 0, so the last is {count - 1}/{count}. "
                f"For a Slurm array, use --array=0-{count - 1}."
            )
        return cls(index, count)

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def seeds(self, plan: Plan) -> dict[str, list[int]]:
        """The seeds that this shard trains of each variant in which it has a part.

        A variant's seeds need the outcome of its sweep, so a sweep keeps a variant in one shard.
        """
        if plan.learning_rates:
            return {v.name: plan.seeds for v in plan.variants[self.index :: self.count]}
        own = {
            variant.name: plan.seeds[(self.index - i * len(plan.seeds)) % self.count :: self.count]
            for i, variant in enumerate(plan.variants)
        }
        return {name: seeds for name, seeds in own.items() if seeds}


def train_seeds(
    shard: Shard,
    plan: Plan,
    unsettled: Callable[[], list[str]],
    train: Callable[[dict[str, list[int]]], None],
) -> None:
    """Calls `train` with each variant's seeds, until the shard has none left that may be needed.

    Under `seeds: auto` a shard cannot know what the others' runs will show, so it goes on in the
    order of the seeds for as long as the stored runs leave a variant `unsettled`. Verdicts use
    only the seeds that one machine would have trained.
    """
    left = shard.seeds(plan)
    if not left:
        unit = "variants, as it sweeps learning rates" if plan.learning_rates else "runs"
        logger.warning("Shard %s has nothing to do: the study has too few %s.", shard, unit)
    if not plan.max_seeds:
        train(left)
        return
    while waiting := [name for name in unsettled() if left.get(name)]:
        seed = min((left[name][0] for name in waiting), key=plan.seeds.index)
        due = [name for name in waiting if left[name][0] == seed]
        train({name: [seed] for name in due})
        left |= {name: left[name][1:] for name in due}
