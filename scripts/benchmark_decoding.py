"""Decoding speed beside transformers and CTranslate2: float32 on the CPU, with the same threads.

    python scripts/benchmark_decoding.py                     # every part
    python scripts/benchmark_decoding.py gpt2 --repeats 5

Parts: gpt2 and classic (greedy), t5 (beam search), cache (time per token against the cache's
size) and memory (the peak while loading). The libraries take turns, and each one's median is
shown. Needs the parity extra and `pip install ctranslate2`; downloads GPT-2 and t5-small.
"""

import argparse
import functools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import jax
import numpy as np
import psutil

import jaxformer as jf
from jaxformer.decoding import Decoder
from jaxformer.hub import export_hf, import_model

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
PROMPT = 32
# XLA uses every core that the process may run on. Restrict all three with taskset.
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
SENTENCES = [
    "A dog runs across the wet grass to fetch a red ball.",
    "Two children are building a castle of sand on the beach.",
    "The committee will publish its report at the end of next month.",
    "She bought fresh bread and cheese at the market this morning.",
    "Our train was late, so we missed the beginning of the concert.",
    "A man in a blue jacket is repairing his bicycle.",
    "The museum is closed on Mondays and on public holidays.",
    "Please send me the documents before the meeting on Friday.",
]

Run = Callable[[], list[list[int]]]


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    time.sleep(0.1)  # The last library's threads spin for a while before they sleep.
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def compare(title: str, runs: dict[str, Run], repeats: int) -> None:
    """Prints each library's speed, what its first call added, and whether the outputs agree."""
    first = {name: timed(run) for name, run in runs.items()}
    turns = [{name: timed(run)[0] for name, run in runs.items()} for _ in range(repeats)]
    seconds = {name: statistics.median(turn[name] for turn in turns) for name in runs}
    speed = {name: sum(map(len, first[name][1])) / seconds[name] for name in runs}
    print(f"\n{title}")
    for name, (cold, rows) in first.items():
        same = sum(a == b for a, b in zip(rows, first["transformers"][1], strict=True))
        print(
            f"  {name:<13}{speed[name]:9.1f} tokens/s {speed[name] / speed['transformers']:6.2f}x"
            f"   first call {cold - seconds[name]:+5.1f} s"
            f"   rows equal to transformers' {same}/{len(rows)}",
            flush=True,
        )


@functools.cache
def ours(source: str) -> tuple[Decoder, Any]:
    model, variables, tokenizer, _ = import_model(source, jf.RuntimeConfig(precision="float32"))
    return Decoder(model, variables), tokenizer


def others(source: str, seq2seq: bool = False) -> tuple[Any, Any, list[str]]:
    """The model in transformers and in CTranslate2, which names tokens by their strings."""
    import ctranslate2
    import torch
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    auto = hf.AutoModelForSeq2SeqLM if seq2seq else hf.AutoModelForCausalLM
    model = auto.from_pretrained(source, dtype=torch.float32).eval()
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(source).convert(folder, force=True)
        kind = ctranslate2.Translator if seq2seq else ctranslate2.Generator
        engine = kind(folder, compute_type="float32", intra_threads=THREADS)
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    return model, engine, tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))


def greedy(title: str, source: str, options: argparse.Namespace) -> None:
    """Every library makes the same number of tokens, since none may stop early."""
    import torch

    (decoder, tokenizer), (model, engine, names), new = ours(source), others(source), options.tokens

    # An exported model bans its special tokens, which only transformers would go and apply.
    model.generation_config.suppress_tokens = model.generation_config.bad_words_ids = None

    def runs(prompts: list[list[int]]) -> dict[str, Run]:
        def transformers() -> list[list[int]]:
            inputs = torch.tensor(prompts)
            with torch.inference_mode():
                found = model.generate(
                    inputs,
                    attention_mask=torch.ones_like(inputs),
                    max_new_tokens=new,
                    min_new_tokens=new,
                    do_sample=False,
                )
            return found[:, PROMPT:].tolist()

        def ctranslate2() -> list[list[int]]:
            found = engine.generate_batch(
                [[names[i] for i in row] for row in prompts],
                max_length=new,
                min_length=new,
                include_prompt_in_result=False,
            )
            return [row.sequences_ids[0] for row in found]

        limits = {"max_new_tokens": new, "min_new_tokens": new, "stop_ids": tokenizer.stop_ids}
        return {
            "jaxformer": lambda: decoder.generate(prompts, temperature=0, **limits),
            "transformers": transformers,
            "CTranslate2": ctranslate2,
        }

    for batch in (1, 8):
        texts = [" ".join(SENTENCES[i:] + SENTENCES[:i]) for i in range(batch)]
        prompts = [ids[:PROMPT] for ids in tokenizer.encode_batch(texts)]
        heading = f"{title}, batch {batch}, {PROMPT}-token prompt, {new} new tokens, greedy"
        compare(heading, runs(prompts), options.repeats)


def gpt2(options: argparse.Namespace) -> None:
    greedy("GPT-2 124M", GPT2, options)


def classic(options: argparse.Namespace) -> None:
    """With random weights. All three read it from a folder in GPT-2's format."""
    model = jf.LanguageModel(jf.ModelConfig())
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 1), np.int32))
    symbols = set(" ".join(SENTENCES))
    symbols |= {chr(0x100 + i) for i in range(model.config.vocab_size - 4 - len(symbols))}
    with tempfile.TemporaryDirectory() as folder:
        export_hf(folder, model, variables, jf.Tokenizer.train("char", symbols))
        greedy("The classic 1.9M model", folder, options)


def t5(options: argparse.Namespace) -> None:
    import torch

    (decoder, tokenizer), (model, engine, names) = ours(T5), others(T5, seq2seq=True)
    sources = tokenizer.encode_batch("translate English to German: " + s for s in SENTENCES)
    end, new, ids = tokenizer.eos_id, options.tokens, {name: i for i, name in enumerate(names)}

    def jaxformer() -> list[list[int]]:
        special = {"start_ids": [tokenizer.start_id], "stop_ids": [end]}
        found = decoder.search(sources, beam_size=4, max_new_tokens=new, **special)
        return [best.ids for (best,) in found]

    def transformers() -> list[list[int]]:
        inputs = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sources)), batch_first=True)
        with torch.inference_mode():
            found = model.generate(
                inputs, attention_mask=inputs != 0, num_beams=4, max_new_tokens=new
            )
        return [row[: [*row, end].index(end)] for row in found[:, 1:].tolist()]

    def ctranslate2() -> list[list[int]]:
        tokens = [[names[i] for i in row] for row in sources]
        found = engine.translate_batch(tokens, beam_size=4, max_decoding_length=new)
        return [[ids[name] for name in row.hypotheses[0]] for row in found]

    runs = {"jaxformer": jaxformer, "transformers": transformers, "CTranslate2": ctranslate2}
    compare(f"t5-small, {len(sources)} sentences, 4 beams", runs, options.repeats)


def cache(options: argparse.Namespace) -> None:
    """A step reads the whole cache, full or not, so a few steps show its cost."""
    decoder, _ = ours(GPT2)
    print("\nGPT-2 124M, batch 1, streamed")
    for slots in (64, 512, 1024):
        stream = decoder.stream([0] * 16, max_new_tokens=slots - 16, temperature=0)
        moments = [time.perf_counter() for _ in zip(range(34), stream, strict=False)]
        step = statistics.median(np.diff(moments)[1:])
        print(f"  cache of {slots + 16:>4} tokens: {step * 1e3:6.1f} ms a token", flush=True)


def memory(options: argparse.Namespace) -> None:
    command = [sys.executable, __file__, "--load"]
    runtime, peak, weights = map(float, subprocess.check_output(command).split())
    print(
        f"\nLoading GPT-2: {weights:.0f} MB of weights, {runtime:.0f} MB of runtime, a peak of "
        f"{peak:.0f} MB: the runtime plus {(peak - runtime) / weights:.2f} times the weights"
    )


def load_alone() -> None:
    """In a new process: prints the megabytes before loading, at the peak, and of the weights."""
    load = jf.load
    jax.device_put(0.0).block_until_ready()
    runtime = psutil.Process().memory_info().rss
    loaded = load(GPT2)
    jax.block_until_ready(Decoder(loaded.model, loaded.variables).variables)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(loaded.variables))
    print(runtime / 1e6, peak / 1e6, weights / 1e6)


def main() -> None:
    # Memory comes first, since a child process starts with its parent's peak.
    parts = {part.__name__: part for part in (memory, gpt2, classic, t5, cache)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--repeats", type=int, default=3, help="timed turns for each library")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens in each row")
    parser.add_argument("--load", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.load:
        return load_alone()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}; choose from {', '.join(parts)}")
    print(f"jax {jax.__version__}, {THREADS} threads", flush=True)
    for name, part in parts.items():
        if name in options.parts or not options.parts:
            part(options)


if __name__ == "__main__":
    main()
