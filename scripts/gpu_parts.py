"""The last part of benchmark_gpu.py: each newer part of the model, and decoding.

A line of JSON is printed as each case ends, so that a time limit loses only the later ones.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from benchmark_gpu import TINY, timed

import jaxformer as jf
from jaxformer.config import load_config
from jaxformer.distributed.mesh import build_mesh
from jaxformer.hub import export_hf
from jaxformer.models import init_params
from jaxformer.training.compiled_step import CompiledStep

# Two layers of GPT-2's width compile in a fraction of the time that twelve take.
PARTS = {
    "packed documents": {},
    "experts": {"moe": {"experts": 8, "top_k": 2}},
    "latent attention": {"attention": "latent", "position": "rope"},
    "gated DeltaNet": {"attention": "gated_delta"},
}
ROWS, PROMPT, NEW = 8, 32, 32


def training(changes: dict[str, Any], tiny: bool) -> dict[str, Any]:
    """Thirteen steps on one batch, in which each row holds two documents."""
    settings = {"model": (TINY if tiny else {}) | {"layers": 2} | changes}
    settings |= {"train": {"batch_size": ROWS, "micro_batches": 1}, "optimizer.warmup_steps": 0}
    config = load_config("gpt2-124m", settings)
    model = jf.LanguageModel(config.model, config.runtime)
    program = CompiledStep(config, model, build_mesh(config.mesh, jax.devices()[:1]))
    tokens = np.random.default_rng(0).integers(256, size=(ROWS, config.length + 1), dtype="i4")
    segments = 1 + (np.arange(config.length) >= config.length // 3).astype("i4")
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    batch |= {
        "weights": np.ones((ROWS, config.length), "f4"),
        "segment_ids": np.tile(segments, (ROWS, 1)),
    }
    with jax.set_mesh(program.mesh):
        state, batch = program.start(0, 1e-3, {}), program.sharder.put(batch)

        def step() -> Any:
            nonlocal state
            state, metrics = program.step(state, batch)
            return metrics["loss"]

        found = timed(step, 10)
    return found | {"ok": found["last_loss"] < found["first_loss"]}


def decoding(tiny: bool) -> dict[str, Any]:
    """Greedy tokens a second at batch 1, for GPT-2 with random weights."""
    import torch
    import transformers

    model = jf.LanguageModel(load_config("gpt2-124m", {"model": TINY if tiny else {}}).model)
    params = jax.jit(init_params, static_argnums=0)(model, jax.random.key(0))
    prompt, device = list(range(PROMPT)), "cpu" if tiny else "cuda"
    with tempfile.TemporaryDirectory() as folder:
        export_hf(folder, model, {"params": params})
        ours = jf.load(folder, ["runtime.weights=bfloat16"]).decoder
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    theirs, inputs = theirs.to(device), torch.tensor([prompt], device=device)

    def speed(generate: Callable[[], list[Any]]) -> float:
        generate()
        start = time.perf_counter()
        return len(generate()) / (time.perf_counter() - start)

    limits = {"max_new_tokens": NEW, "min_new_tokens": NEW}
    return {
        "jaxformer": speed(lambda: ours.generate([prompt], temperature=0, **limits)[0]),
        "transformers": speed(
            lambda: theirs.generate(inputs, do_sample=False, **limits)[0, PROMPT:].tolist()
        ),
        "ok": True,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="a tiny model")
    tiny = parser.parse_args().cpu
    for name, changes in PARTS.items():
        print(json.dumps({name: training(changes, tiny)}), flush=True)
    print(json.dumps({"decoding": decoding(tiny)}), flush=True)
