"""Time and memory of one gated DeltaNet layer's gradient, from 1,024 to 8,192 tokens.

Memory is what XLA's analysis reports for temporary buffers, so it is the same on every run.
"""

import argparse
import json
import timeit
from typing import Any

import jax

from jaxformer import ModelConfig
from jaxformer.nn import GatedDeltaNet


def measure(config: ModelConfig, length: int, repeats: int) -> dict[str, float]:
    """The forward and backward pass on one row. The time is the least of `repeats`."""
    layer, key = GatedDeltaNet(config), jax.random.key(0)
    x = jax.random.normal(key, (1, length, config.width))
    variables = jax.jit(layer.init)(key, x[:, :1])

    def loss(variables: Any, x: jax.Array) -> jax.Array:
        y: Any = layer.apply(variables, x)
        return (y**2).mean()

    step: Any = jax.jit(jax.grad(loss, (0, 1))).lower(variables, x).compile()
    times = timeit.repeat(
        lambda: jax.block_until_ready(step(variables, x)), number=1, repeat=repeats
    )
    return {
        "length": length,
        "milliseconds": round(min(times) * 1e3, 1),
        "megabytes": round(step.memory_analysis().temp_size_in_bytes / 1e6, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    for tokens in options.lengths:
        row = measure(ModelConfig(attention="gated_delta"), tokens, options.repeats)
        print(json.dumps(row), flush=True)
