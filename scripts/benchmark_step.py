"""The classic model's train step at batch 32 on a CPU, beside stock Flax layers and PyTorch.

Each contender has a process of its own, and they take turns. Ours runs as `jaxformer train`
runs it. PyTorch is left out if it is not installed. --modern times the modern block with Muon.
"""

import argparse
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

VOCAB, LENGTH, WIDTH, HEADS = 312, 128, 192, 6
MODERN = "--modern" in sys.argv
PARAMETERS = 1_743_552 if MODERN else 1_924_536
Step = Callable[[], object]


def ours(rows: np.ndarray, overrides: list[str]) -> Step:
    """The real compiled step."""
    from jaxformer.distributed import cpu

    cpu.keep_freed_memory()
    import jax

    from jaxformer.api.resolve import without_data
    from jaxformer.distributed.mesh import build_mesh
    from jaxformer.training.compiled_step import CompiledStep

    preset, *own = ["lm-modern", "optimizer.name=muon"] if MODERN else ["lm-classic"]
    config, model = without_data(preset, [f"train.batch_size={len(rows)}", *own, *overrides])
    program = CompiledStep(config, model, build_mesh(config.mesh))
    assert program.parameters == PARAMETERS
    jax.set_mesh(program.mesh)
    weights = np.ones((len(rows), LENGTH), np.float32)
    batch = program.sharder.put(
        {"inputs": rows[:, :-1], "targets": rows[:, 1:], "weights": weights}
    )
    state = program.start(0, 1e-3, {})
    program.step.lower(state, batch).compile()
    cpu.release_compiler_memory()

    def step() -> object:
        nonlocal state
        state, metrics = program.step(state, batch)
        return jax.block_until_ready((state, metrics))

    return step


def stock_flax(rows: np.ndarray, overrides: list[str]) -> Step:
    """The same model and update from Flax's own layers, jitted and donated."""
    import flax.linen as nn
    import jax
    import optax

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens: jax.Array) -> jax.Array:
            x = nn.Embed(VOCAB, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(np.arange(LENGTH))
            mask = nn.make_causal_mask(tokens[:1], dtype=bool)
            for _ in range(4):
                x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
                hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)), approximate=False)
                x += nn.Dense(WIDTH)(hidden)
            return nn.Dense(VOCAB)(nn.LayerNorm()(x))

    def loss(params: Any, rows: jax.Array) -> jax.Array:
        logits = Model().apply(params, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    def update(state: Any, rows: jax.Array) -> Any:
        params, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(params, rows), moments, params)
        return optax.apply_updates(params, updates), moments

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    params = jax.jit(Model().init)(jax.random.key(0), rows[:, :-1])
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == PARAMETERS
    state, compiled = (params, optimizer.init(params)), jax.jit(update, donate_argnums=0)

    def step() -> object:
        nonlocal state
        return jax.block_until_ready(state := compiled(state, rows))

    return step


def pytorch(rows: np.ndarray, overrides: list[str]) -> Step:
    """Eager PyTorch with fused attention and fused AdamW."""
    import modern_pytorch
    import nanogpt_recipe as recipe
    import torch

    model: Any = recipe.Model(VOCAB, LENGTH, WIDTH, HEADS, bias=True)
    model = modern_pytorch.Model(VOCAB, LENGTH, WIDTH, HEADS) if MODERN else model
    assert sum(weight.numel() for weight in model.parameters()) == PARAMETERS
    optimizer: Any = (modern_pytorch.MuonAndAdam if MODERN else recipe.make_optimizer)(model)
    return lambda: recipe.train_step(model, optimizer, torch.from_numpy(rows).long())


def matmul(rows: np.ndarray, overrides: list[str]) -> Step:
    """One large product, to measure what the machine can do."""
    import jax

    x, product = jax.numpy.ones((2048, 2048)), jax.jit(jax.numpy.matmul)
    return lambda: product(x, x).block_until_ready()


CONTENDERS = {f.__name__: f for f in (ours, stock_flax, pytorch, matmul)}


def serve(step: Step) -> None:
    """Times three steps whenever a line arrives."""
    for _ in sys.stdin:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        print(json.dumps([statistics.median(times), peak]), flush=True)


def main() -> None:
    """Prints each contender's median step, and how many times as fast ours is."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--modern", action="store_true")
    parser.add_argument("--python", help="also time ours under this Python, which has another JAX")
    parser.add_argument("--serve", choices=CONTENDERS, help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    if options.serve:
        rows = np.random.default_rng(0).integers(0, VOCAB, (options.batch_size, LENGTH + 1))
        return serve(CONTENDERS[options.serve](rows.astype(np.int32), options.overrides))

    names = [n for n in CONTENDERS if n != "pytorch" or importlib.util.find_spec("torch")]
    names = [name for name in names if name != "stock_flax" or not MODERN]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    commands = {name: [sys.executable, *sys.argv, "--serve", name] for name in names}
    if options.python:
        commands["other_jax"] = [options.python, *commands["ours"][1:]]
    workers = {
        name: subprocess.Popen(command, env=environment, **pipes)
        for name, command in commands.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in workers}
    peaks = {}
    for _ in range(options.rounds + 1):
        for name, worker in workers.items():
            worker.stdin.write("go\n")
            elapsed, peaks[name] = json.loads(worker.stdout.readline())
            seconds[name].append(elapsed)
    for worker in workers.values():
        worker.communicate()

    timed = {name: np.array(times[1:]) for name, times in seconds.items()}  # The first compiled.
    rate = 2 * 2048**3 / np.median(timed.pop("matmul"))
    flops = 6 * (4 * ((11 if MODERN else 12) * WIDTH**2 + 2 * LENGTH * WIDTH) + WIDTH * VOCAB)
    print(f"A large matrix product runs at {rate / 1e9:.0f} GFLOP/s.")
    print(f"{'':12}{'seconds':>8}{'ours is':>9}{'MFU':>14}{'peak MB':>9}")
    for name, times in timed.items():
        median, ratio = np.median(times), np.median(times / timed["ours"])
        share = flops * options.batch_size * LENGTH / median / rate
        print(f"{name:12}{median:8.3f}{ratio:8.2f}×{share:14.0%}{peaks[name] / 1e6:9.0f}")


if __name__ == "__main__":
    main()
