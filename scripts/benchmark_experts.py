"""The classic model's train step on a CPU with top 2 of 8 experts, beside the dense step.

Each expert is half as wide as the dense layer, so a token meets as many weights in both. The two
take turns in one process, each compiled as `jaxformer train` compiles it.
"""

import argparse
import time
from collections.abc import Callable

import jax
import numpy as np

from jaxformer.api.resolve import without_data
from jaxformer.distributed import cpu
from jaxformer.distributed.mesh import build_mesh
from jaxformer.training.compiled_step import CompiledStep

CONTENDERS = {
    "dense": [],
    "experts": ["model.moe.experts=8", "model.moe.top_k=2", "model.ffn_width=384"],
}


def timed_step(overrides: list[str]) -> Callable[[], tuple[float, float]]:
    """A function that takes one step, and returns its seconds on the clock and of CPU time."""
    config, model = without_data("lm-classic", overrides)
    program = CompiledStep(config, model, build_mesh(config.mesh))
    jax.set_mesh(program.mesh)
    state, random = program.start(0, 1e-3, {}), np.random.default_rng(0)

    def step() -> tuple[float, float]:
        nonlocal state
        shape = (config.train.batch_size, config.length + 1)
        rows = random.integers(0, model.config.vocab_size, shape, np.int32)
        inputs, weights = rows[:, :-1], np.ones(rows[:, 1:].shape, np.float32)
        batch = program.sharder.put({"inputs": inputs, "targets": rows[:, 1:], "weights": weights})
        clock, used = time.perf_counter(), time.process_time()
        state, _ = jax.block_until_ready(program.step(state, batch))
        return time.perf_counter() - clock, time.process_time() - used

    step()  # Compiles.
    return step


def main() -> None:
    """Prints each contender's median step, and the median ratio of the two."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    cpu.keep_freed_memory()
    common = ["train.batch_size=32", *options.overrides]
    steps = [timed_step([*own, *common]) for own in CONTENDERS.values()]
    times = np.array([[step() for step in steps] for _ in range(options.rounds)])

    print(f"{'':10}{'seconds':>9}{'CPU seconds':>13}")
    for name, (clock, used) in zip(CONTENDERS, np.median(times, axis=0), strict=True):
        print(f"{name:10}{clock:9.3f}{used:13.3f}")
    clock, used = np.median(times[:, 1] / times[:, 0], axis=0)
    print(f"{'ratio':10}{clock:9.2f}{used:13.2f}")


if __name__ == "__main__":
    main()
