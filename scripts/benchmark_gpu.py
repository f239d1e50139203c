"""Runs the GPU tests, then trains gpt2-124m beside the same model in PyTorch. See docs/gpu.md.

Then gpu_parts.py tries the newer parts of the model, and decoding. Each of the four parts is a
process of its own, with a time limit. Together they take at most ten minutes. --cpu runs a tiny
model and no tests: it shows that the script works, nothing more.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxformer.config import RunConfig, load_config
from jaxformer.errors import InputError, RunError

ROOT = Path(__file__).resolve().parent.parent
LIMIT_SECONDS = 590
TEST_SECONDS = 150
WARM_UP_STEPS = 3
TINY = {"vocab_size": 256, "max_len": 64, "width": 32, "layers": 2, "heads": 2}
# Dense bfloat16 TFLOP/s. The first name that is part of the card's name applies.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}
CONVENTION = (
    "FLOPs are those of matrix products, 2 for each multiply-add and 3 forward passes for each "
    "step: 6 per weight and token, plus 12 x layers x width x length for attention. The causal "
    "mask earns no discount and recomputation no credit. The peak is dense bfloat16."
)


def run_config(options: argparse.Namespace) -> RunConfig:
    """The preset, with one micro-batch to each optimizer step."""
    changes: dict[str, Any] = {
        "train": {"batch_size": options.batch_size, "micro_batches": 1},
        "optimizer": {"schedule": "constant", "warmup_steps": 0},
        "model": TINY if options.cpu else {"vocab_size": options.vocab_size},
    }
    return load_config("gpt2-124m", changes)


def timed(step: Callable[[], Any], steps: int) -> dict[str, float]:
    """`step()` returns a loss on the device. Reading one waits for all the work before it."""
    began = time.perf_counter()
    losses = [float(step()) for _ in range(WARM_UP_STEPS)]
    warm = time.perf_counter()
    losses.append(float([step() for _ in range(steps)][-1]))
    return {
        "warm_up_seconds": warm - began,
        "step_seconds": (time.perf_counter() - warm) / steps,
        "first_loss": losses[0],
        "last_loss": losses[-1],
    }


def measure_jaxformer(config: RunConfig, tokens: Any, options: argparse.Namespace) -> dict:
    """The step that `jaxformer train` runs."""
    import jax
    import numpy as np

    from jaxformer.analysis.costs import flops_per_token
    from jaxformer.distributed.mesh import build_mesh
    from jaxformer.models import LanguageModel
    from jaxformer.planning.kernel import planned_kernel
    from jaxformer.training.compiled_step import CompiledStep

    device, model = jax.devices()[0], LanguageModel(config.model, config.runtime)
    program = CompiledStep(config, model, build_mesh(config.mesh, [device]))
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    weights = np.ones(targets.shape, np.float32)
    with jax.set_mesh(program.mesh):
        batch = program.sharder.put({"inputs": inputs, "targets": targets, "weights": weights})
        state = program.start(config.seed, config.optimizer.learning_rate, {})

        def step() -> Any:
            nonlocal state
            state, metrics = program.step(state, batch)
            return metrics["loss"]

        return timed(step, options.steps) | {
            "version": f"jax {jax.__version__}",
            "device": device.device_kind,
            "attention": planned_kernel(model.config, model.runtime, config.length, causal=True)[0],
            "parameters": program.parameters,
            "peak_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use"),
            "flops_per_token": flops_per_token(model, config.length),
        }


def measure_pytorch(config: RunConfig, tokens: Any, options: argparse.Namespace) -> dict:
    """The same model, optimizer and batch."""
    import torch
    from gpt2_pytorch import GPT2, make_step

    device = "cpu" if options.cpu else "cuda"
    torch.manual_seed(config.seed)
    model = GPT2(config.model).to(device)
    step = make_step(model, config.optimizer, torch.from_numpy(tokens).long().to(device))
    return timed(step, options.steps) | {
        "version": f"torch {torch.__version__}",
        "device": "cpu" if options.cpu else torch.cuda.get_device_name(),
        "attention": "sdpa",
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "peak_bytes": None if options.cpu else torch.cuda.max_memory_allocated(),
    }


SIDES = {"jaxformer": measure_jaxformer, "pytorch": measure_pytorch}
NEEDS = {"jaxformer": "the cuda extra", "pytorch": "a CUDA build of torch"}


def python(arguments: list[str], cpu: bool, seconds: float) -> subprocess.CompletedProcess:
    """Runs Python with its output captured and its errors shown. Out of time is status 124."""
    command = [sys.executable, *arguments]
    env = os.environ | {"JAX_PLATFORMS": "cpu" if cpu else "cuda", "TPU_SKIP_MDS_QUERY": "1"}
    try:
        return subprocess.run(
            command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired as error:
        print(f"Stopped after {seconds:.0f} seconds.", file=sys.stderr)
        return subprocess.CompletedProcess(command, 124, (error.stdout or b"").decode())


def compare(options: argparse.Namespace) -> dict[str, Any]:
    """Runs the four parts. One that fails is reported, and the others still run."""
    config, deadline = run_config(options), time.monotonic() + LIMIT_SECONDS
    report: dict[str, Any] = {"batch": [options.batch_size, config.length], "failed": []}
    if not options.cpu:
        if python(["-c", "import jax; jax.devices()"], False, 60).returncode:
            raise InputError("JAX finds no GPU. Install the cuda extra, or pass --cpu.")
        tests = python(["-m", "pytest", "-q", "-m", "gpu", "tests"], False, TEST_SECONDS)
        print(tests.stdout, file=sys.stderr)
        report["tests"] = (tests.stdout.splitlines() or ["did not finish"])[-1]
        if tests.returncode or "passed" not in report["tests"]:
            report["failed"].append("The GPU tests did not pass.")
    for done, name in enumerate(SIDES):
        share = (deadline - time.monotonic()) / (len(SIDES) + 1 - done)
        script = str(Path(__file__).resolve())
        side = python([script, *sys.argv[1:], "--side", name], options.cpu, share)
        if side.returncode:
            report["failed"].append(f"{name} did not finish; see above. It needs {NEEDS[name]}.")
        else:
            report[name] = json.loads(side.stdout.splitlines()[-1])

    script, left = str(Path(__file__).with_name("gpu_parts.py")), deadline - time.monotonic()
    parts = python([script, *["--cpu"] * options.cpu], options.cpu, left)
    rows = (json.loads(line) for line in parts.stdout.splitlines() if line.startswith("{"))
    report["parts"] = {name: found for row in rows for name, found in row.items()}
    if parts.returncode or not all(found["ok"] for found in report["parts"].values()):
        report["failed"].append("gpu_parts.py did not finish, or a loss did not fall.")

    sides = [report[name] for name in SIDES if name in report]
    if len({side["parameters"] for side in sides}) > 1:
        raise RunError("The two models differ in size, so their speeds cannot be compared.")
    flops = report.get("jaxformer", {}).get("flops_per_token")
    for side in sides:
        known = (peak for card, peak in PEAK_TFLOPS.items() if card in side["device"])
        peak = options.peak_tflops or next(known, None)
        speed = side["tokens_per_second"] = (
            options.batch_size * config.length / side["step_seconds"]
        )
        side["share_of_peak"] = speed * flops / (peak * 1e12) if peak and flops else None
    if len(sides) == 2:
        report["speed_ratio"] = sides[0]["tokens_per_second"] / sides[1]["tokens_per_second"]
    return report | {"convention": CONVENTION}


def show(report: dict[str, Any]) -> None:
    """Prints the report for a reader."""
    print(f"GPU tests: {report.get('tests', 'not run')}")
    print("Batch: {} rows of {} tokens".format(*report["batch"]))
    for name in [name for name in SIDES if name in report]:
        side = report[name]
        memory, share = side["peak_bytes"], side["share_of_peak"]
        print(
            f"{name} ({side['version']}, {side['attention']}, {side['device']}): "
            f"{side['tokens_per_second']:,.0f} tokens/s, "
            f"peak memory {f'{memory / 2**30:.1f} GiB' if memory else 'unknown'}, "
            f"MFU {f'{share:.1%}' if share else 'unknown without --peak-tflops'}, "
            f"loss {side['first_loss']:.2f} to {side['last_loss']:.2f}"
        )
    if "speed_ratio" in report:
        print(f"jaxformer runs at {report['speed_ratio']:.2f} times the speed of PyTorch.")
    for name, found in report["parts"].items():
        print(f"{name}: " + ", ".join(f"{key} {value:.4g}" for key, value in found.items()))
    print(report["convention"], *report["failed"], sep="\n")


def main() -> int:
    """Returns the exit status: 2 for a mistake, 1 if a part failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="a tiny model on the CPU")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=30, help="timed steps, after the warm-up")
    parser.add_argument("--vocab-size", type=int, default=50257, help="for both; try 50304")
    parser.add_argument("--peak-tflops", type=float, help="the card's dense bfloat16 peak")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--side", choices=SIDES, help="measure only this one, and print JSON")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1.")
    if options.side:
        import numpy as np

        config = run_config(options)
        shape = (options.batch_size, config.length + 1)
        tokens = np.random.default_rng(0).integers(config.model.vocab_size, size=shape)
        print(json.dumps(SIDES[options.side](config, tokens.astype(np.int32), options)))
        return 0
    try:
        report = compare(options)
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    print(json.dumps(report, indent=2)) if options.json else show(report)
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
