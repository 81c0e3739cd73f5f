"""Each job in jaxmodels, through the code that its commands run."""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxmodels
from benchmarks.arithmetic import flops
from benchmarks.worker import LORA_RANK, LORA_TOKENS, PROMPT_TOKENS, Job, Timings, serve, timed, timed_reply, token_ids
from jaxmodels.evaluation.suite import BUNDLED, own_task
from jaxmodels.evaluation.task import EvalOptions
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.inputs.rows import read_rows
from jaxmodels.weights.load import named_variables


def _load(job: Job, parts: list[str] | None) -> jaxmodels.Model:
    return jaxmodels.load(job["folder"], dtype=job["dtype"], quant=job.get("quant"), parts=parts)


def _noise(job: Job) -> Any:
    rng = np.random.default_rng(0)
    if job["kind"] == "audio":
        return rng.normal(0, 0.1, job["size"] * 16_000), 16_000
    return rng.integers(0, 256, (*job["size"], 3), np.uint8)


def tower(job: Job) -> Timings:
    model, kind = _load(job, [TOWER_OF[job["kind"]]]), job["kind"]
    media = model._media(kind, _noise(job))
    count = flops(getattr(type(model.module), f"encode_{kind}"), model.module, *media.arrays)
    return {"tower": timed(lambda: model._embeddings([media]), job) | {"flops": count}}


def unitok(job: Job) -> Timings:
    model = _load(job, ["vision", "quantizer", "decoder"])
    media, module = model._media("image", _noise(job)), model.module
    codes = np.random.default_rng(0).integers(0, 4096, (1, 8, 256), np.int32)
    return {
        "encode": timed(lambda: model._codes([media]), job)
        | {"flops": flops(type(module).encode, module, *media.arrays)},
        "decode": timed(lambda: model._pictures(codes), job) | {"flops": flops(type(module).decode, module, codes)},
    }


def _replier(model: jaxmodels.Model, new_tokens: int, prompts: list[Prompt]) -> Callable[..., None]:
    generator = dataclasses.replace(model._generator({"max_new_tokens": new_tokens, "temperature": 0}), stop_ids=())

    def generate(tick: Callable[[], None] = lambda: None) -> None:
        for _ in generator.steps(model._reader(len(prompts)), prompts):
            tick()

    return generate


def reply(job: Job) -> Timings:
    model, ids = _load(job, ["decoder"]), token_ids(PROMPT_TOKENS)
    timings = timed_reply(_replier(model, 1 + job["new_tokens"], [Prompt(tuple(ids))]), job)

    def prefill(module: Any, tokens: jax.Array) -> Any:
        return module.decode(tokens, tokens, None, module.empty_cache(1, PROMPT_TOKENS))[1]

    timings["prefill"]["flops"] = flops(prefill, model.module, np.array([ids]))
    # A step reads every weight but the per-layer table, of which it takes one row.
    weights = (each for name, each in named_variables(model.module).items() if "per_layer_embeddings" not in name)
    timings["decode"]["bytes"] = sum(each[...].nbytes for each in weights)
    return timings


def lora(job: Job) -> Timings:
    """A whole run of `finetune`, whose own record gives each step's time."""
    with tempfile.TemporaryDirectory() as scratch:
        run, text = Path(scratch, "run"), Path(scratch, "text.txt")
        text.write_text((BUNDLED / "text.txt").read_text() * 4)
        settings = {"lora_rank": LORA_RANK, "batch_size": 1, "sequence_length": LORA_TOKENS, "dtype": job["dtype"]}
        jaxmodels.finetune(job["folder"], data=text, out=run, steps=1 + job["repeats"], **settings)
        first, *seconds = (row.fields.number("seconds") for row in read_rows(run / "metrics.jsonl"))
    # With frozen weights, the backward pass costs what the forward pass does.
    module = _load(job, None).module
    count = 2 * flops(type(module).__call__, module, np.array([token_ids(LORA_TOKENS)]))
    return {"step": {"first": first, "seconds": seconds, "flops": count}}


def growth(job: Job) -> Timings:
    model = _load(job, None)
    prompts = [Prompt(tuple(token_ids(job["tokens"])))] * job["rows"]
    return {"whole": timed(_replier(model, job["new_tokens"], prompts), job)}


def evaluation(job: Job) -> Timings:
    model = _load(job, None)
    text = model.tokenizer.decode(model.tokenizer.encode((BUNDLED / "text.txt").read_text())[: job["tokens"]])
    row = {"text": text, "prompt": text, "choices": [f"choice {number}" for number in range(4)], "answer": 0}
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "data.jsonl")).write_text(f"{json.dumps(row)}\n" * job["rows"])
        return {"whole": timed(lambda: own_task(job["task"], data, EvalOptions(), None).run(model), job)}


if __name__ == "__main__":
    works = (tower, unitok, reply, lora, growth, evaluation)
    serve({work.__name__: work for work in works}, "jaxmodels", "jax", "flax")
