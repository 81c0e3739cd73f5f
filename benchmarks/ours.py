"""Each job in jaxmodels, through the code that its commands run."""

import bisect
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxmodels
from benchmarks import data
from benchmarks.worker import (
    LORA_RANK,
    PROMPT_TOKENS,
    Job,
    Timings,
    serve,
    timed,
    timed_mix,
    timed_reply,
    token_ids,
)
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.data.examples.tokens import TokenExample, TokenExampleMaker
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.evaluation.suite import BUNDLED, own_task
from jaxmodels.evaluation.task import EvalOptions
from jaxmodels.files import read_lines
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.inference.engine import Engine
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.layers.costs import matmul_flops
from jaxmodels.layers.variables import named_variables
from jaxmodels.parallel.sharding import Devices


def _load(job: Job, parts: list[str] | None) -> Runner:
    return Runner(
        open_checkpoint(job["folder"]),
        compute_dtype(job["dtype"]),
        parts,
        Devices.choose(None, False, None),
        job.get("quant"),
    )


def _noise(job: Job) -> Any:
    rng = np.random.default_rng(0)
    if job["kind"] == "audio":
        return rng.normal(0, 0.1, job["size"] * 16_000), 16_000
    return rng.integers(0, 256, (*job["size"], 3), np.uint8)


def tower(job: Job) -> Timings:
    runner = _load(job, [TOWER_OF[job["kind"]]])
    kind = job["kind"]
    media = runner.prepare_media(kind, _noise(job))
    count = matmul_flops(getattr(type(runner.module), f"encode_{kind}"), runner.module, *media.arrays)
    return {"tower": timed(lambda: runner.embed([media]), job) | {"flops": count}}


def unitok(job: Job) -> Timings:
    runner = _load(job, ["vision", "quantizer", "decoder"])
    media = runner.prepare_media("image", _noise(job))
    module = runner.module
    codes = np.random.default_rng(0).integers(0, 4096, (1, 8, 256), np.int32)
    return {
        "encode": timed(lambda: runner.encode([media]), job)
        | {"flops": matmul_flops(type(module).encode, module, *media.arrays)},
        "decode": timed(lambda: runner.reconstruct(codes), job)
        | {"flops": matmul_flops(type(module).reconstruct, module, codes)},
    }


def _replier(runner: Runner, new_tokens: int, prompts: list[Prompt]) -> Callable[..., None]:
    def generate(tick: Callable[[], None] = lambda: None) -> None:
        jobs = (runner.generation(prompt, {"max_new_tokens": new_tokens, "temperature": 0}) for prompt in prompts)
        for _ in Engine(runner.module, runner.devices, stop_ids=(), slots=len(prompts)).run(jobs, interleaves=False):
            tick()

    return generate


def reply(job: Job) -> Timings:
    runner = _load(job, ["decoder"])
    ids = token_ids(PROMPT_TOKENS)
    timings = timed_reply(_replier(runner, 1 + job["new_tokens"], [Prompt(tuple(ids))]), job)

    def prefill(module: Any, tokens: jax.Array) -> Any:
        return module.hidden_states(tokens, tokens, None, module.empty_cache(1, PROMPT_TOKENS)).cache

    timings["prefill"]["flops"] = matmul_flops(prefill, runner.module, np.array([ids]))
    # A step reads every weight but the per-layer table, of which it takes one row.
    weights = (each for name, each in named_variables(runner.module).items() if "per_layer_embeddings" not in name)
    timings["decode"]["bytes"] = sum(each[...].nbytes for each in weights)
    return timings


def mixed_lengths(job: Job) -> Timings:
    model = jaxmodels.load(job["folder"], dtype=job["dtype"])

    def answer(prompts: list[str], lengths: list[int]) -> None:
        own = [{"max_new_tokens": length} for length in lengths]
        replies = model.generate_batch(prompts, raw=True, temperature=0, batch_size=job["slots"], per_prompt=own)
        assert [len(reply.token_ids) for reply in replies] == lengths

    return timed_mix(answer, job)


def _chat_row(job: Job) -> dict[str, Any]:
    """Returns the longest conversation of the bundled text that has the job's tokens and share of targets."""
    text = (BUNDLED / "text.txt").read_text() * 8
    make = TokenExampleMaker(open_checkpoint(job["folder"]))

    def row(asked: int, answered: int) -> dict[str, Any]:
        return {
            "messages": [{"role": "user", "content": text[:asked]}, {"role": "assistant", "content": text[:answered]}]
        }

    def example(asked: int, answered: int) -> TokenExample:
        return make(open_rows([row(asked, answered)])[0])

    sizes = range(1, len(text))
    targets = round(job["scored"] * job["tokens"])
    answered = bisect.bisect_right(sizes, targets, key=lambda size: example(1, size).most_targets)
    return row(bisect.bisect_right(sizes, job["tokens"], key=lambda size: example(size, answered).length), answered)


def lora(job: Job) -> Timings:
    """A whole run of `finetune`, whose own record gives each step's time."""
    rows = [_chat_row(job) if job["scored"] < 1 else {"text": (BUNDLED / "text.txt").read_text() * 40}]
    settings = {"lora_rank": LORA_RANK, "batch_size": 1, "sequence_length": job["tokens"], "dtype": job["dtype"]}
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        jaxmodels.finetune(job["folder"], data=rows, out=run, steps=1 + job["repeats"], mesh="data=1", **settings)
        first, *others = map(json.loads, read_lines(run / "metrics.jsonl"))
    usage = {key: others[-1][key] for key in ("utilisation", "peak_bytes") if key in others[-1]}
    return {"step": {"first": first["seconds"], "seconds": [line["seconds"] for line in others], "usage": usage}}


def growth(job: Job) -> Timings:
    runner = _load(job, None)
    prompts = [Prompt(tuple(token_ids(job["tokens"])))] * job["rows"]
    return {"whole": timed(_replier(runner, job["new_tokens"], prompts), job)}


def evaluation(job: Job) -> Timings:
    runner = _load(job, None)
    text = runner.tokenizer.decode(runner.tokenizer.encode((BUNDLED / "text.txt").read_text())[: job["tokens"]])
    choices = [f"choice {number}" for number in range(4)]
    # Each prompt starts in its own way, or all but the first would come from the prefix cache.
    prompts = (f"{number} {text.partition(' ')[2]}" for number in range(job["rows"]))
    rows = [{"text": text, "prompt": prompt, "choices": choices, "answer": 0} for prompt in prompts]
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "data.jsonl")).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return {"whole": timed(lambda: own_task(job["task"], open_rows(file), EvalOptions(), None).run(runner), job)}


if __name__ == "__main__":
    works = (tower, unitok, reply, mixed_lengths, lora, growth, evaluation, data.checking, data.loading, data.resuming)
    serve({work.__name__: work for work in works}, "jaxmodels", "jax", "flax")
