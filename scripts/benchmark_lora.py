"""LoRA on GPT-2 beside transformers with PEFT: the same initial weights, batches and optimizer.

Each side has a process of its own, and they take turns step by step. Dropout is off, since the two
would draw different masks. Needs the parity extra, and a file of prompts and answers.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

GPT2, RATE = "openai-community/gpt2", 5e-4
Step = Callable[[int], float]


def ours(options: argparse.Namespace, folder: Path) -> Step:
    """The step of `jaxformer train`. It leaves its adapters and batches in `folder`."""
    from jaxformer.cli.common import start

    start(None, training=True)
    import jax

    from jaxformer.distributed import cpu
    from jaxformer.distributed.mesh import build_mesh
    from jaxformer.hub.peft import export_peft
    from jaxformer.training.compiled_step import CompiledStep
    from jaxformer.training.prepared_run import prepare_run

    run = prepare_run(
        {
            "init_from": GPT2,
            "model": {"dropout": 0.0, "attention_dropout": 0.0},
            "data": {"train": options.data, "max_len": options.length},
            "train": {"steps": options.steps, "batch_size": options.batch_size},
            "optimizer": {"schedule": "constant", "warmup_steps": 0, "weight_decay": 0.0},
            "lora": {"rank": 8, "targets": options.targets},
        }
    )
    program = CompiledStep(run.config, run.task.model, build_mesh(run.config.mesh))
    jax.set_mesh(program.mesh)
    state = program.start(0, RATE, program.place(run.initial))
    export_peft(folder / "adapter", run.task.model, program.whole(state), [], GPT2, None, None)
    batches = [run.train_batches().batch(step) for step in range(options.steps)]
    np.savez(folder / "batches.npz", **{k: [batch[k] for batch in batches] for k in batches[0]})

    def step(number: int) -> float:
        nonlocal state
        batch = program.sharder.put(batches[number])
        if not number:
            program.step.lower(state, batch).compile()
            cpu.release_compiler_memory()
        state, metrics = program.step(state, batch)
        return float(jax.block_until_ready((state, metrics))[1]["loss"])

    return step


def theirs(options: argparse.Namespace, folder: Path) -> Step:
    """Eager PyTorch with fused attention and fused AdamW. A mask keeps conversations apart."""
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).eval()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, (0.9, 0.99), weight_decay=0, fused=True)
    batches = {k: torch.from_numpy(v) for k, v in np.load(folder / "batches.npz").items()}

    def step(number: int) -> float:
        batch = {name: arrays[number] for name, arrays in batches.items()}
        allowed = (batch["segment_ids"][:, :, None] == batch["segment_ids"][:, None]).tril()
        labels = torch.where(batch["weights"] > 0, batch["targets"], -100).long()
        loss = model(
            batch["inputs"].long(),
            attention_mask=allowed[:, None],
            position_ids=allowed.sum(-1) - 1,
            labels=labels,
            shift_labels=labels,
            use_cache=False,
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


SIDES = {"jaxformer": ours, "PEFT": theirs}


def serve(step: Step) -> None:
    """Takes the step whose number arrives, and answers with its loss, seconds and peak bytes."""
    for line in sys.stdin:
        start = time.perf_counter()
        loss, seconds = step(int(line)), time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(
            json.dumps([loss, seconds, peak * (1 if sys.platform == "darwin" else 1024)]),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="such as GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    # PEFT has one adapter for GPT-2's queries, keys and values, and would train it otherwise.
    parser.add_argument("--targets", nargs="+", default=["out", "up", "down"])
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(SIDES[options.serve[0]](options, Path(options.serve[1])))

    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    pipes["env"] = os.environ | {"JAX_PLATFORMS": "cpu"}
    workers, rows = {}, {name: [] for name in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(options.steps):
            for name in SIDES:
                if name not in workers:  # The second needs what the first has written.
                    command = [sys.executable, *sys.argv, "--serve", name, folder]
                    workers[name] = subprocess.Popen(command, **pipes)
                workers[name].stdin.write(f"{number}\n")
                rows[name].append(json.loads(workers[name].stdout.readline()))
        for worker in workers.values():
            worker.communicate()
    (losses, seconds, peaks) = np.array(list(rows.values())).transpose(2, 0, 1)
    for name, loss, times, peak in zip(SIDES, losses, seconds, peaks, strict=True):
        print(
            f"{name:10} loss {loss[0]:.4f} to {loss[-1]:.4f}, {np.median(times[1:]):.2f} s a step, "
            f"peak {peak[-1] / 1e6:.0f} MB"
        )
    print(f"Largest difference of the losses: {np.abs(losses[0] - losses[1]).max():.1e}")
    print(f"jaxformer's step takes {np.median(seconds[0, 1:] / seconds[1, 1:]):.2f} of the time.")


if __name__ == "__main__":
    main()
