"""What a timed process does in any library's environment: it reads one job, and prints its timings as JSON."""

import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

Job = dict[str, Any]
Timings = dict[str, dict[str, Any]]
"""For each measure, `first` (which includes compiling), the later `seconds`, and perhaps its `flops` or `bytes`."""

PROMPT_TOKENS = 128
LORA_RANK = 16


def token_ids(count: int) -> list[int]:
    return [300 + 7 * position % 1000 for position in range(count)]


def timed(run: Callable[[], Any], job: Job) -> dict[str, Any]:
    ends = [time.perf_counter()]
    for _ in range(1 + job["repeats"]):
        run()
        ends.append(time.perf_counter())
    first, *seconds = (end - start for start, end in itertools.pairwise(ends))
    return {"first": first, "seconds": seconds}


def timed_reply(generate: Callable[[Callable[[], None]], Any], job: Job) -> Timings:
    """`generate` calls its argument after each new token. Prefill ends at the first, and decoding is per token."""
    prefill = []
    decode = []
    ticks = list[float]()
    for _ in range(1 + job["repeats"]):
        ticks[:] = [time.perf_counter()]
        generate(lambda: ticks.append(time.perf_counter()))
        assert len(ticks) == 2 + job["new_tokens"]
        prefill.append(ticks[1] - ticks[0])
        decode.append((ticks[-1] - ticks[1]) / job["new_tokens"])
    return {name: {"first": each[0], "seconds": each[1:]} for name, each in (("prefill", prefill), ("decode", decode))}


def timed_mix(answer: Callable[[list[str], list[int]], Any], job: Job) -> Timings:
    """Times replies whose lengths are spread evenly over a range, in a random order.

    `answer` gets the prompts and the length of each reply. The prompts are rows of numbers, which a model continues
    without ever stopping. Only the first slots' prompts warm it up, since the whole takes minutes.
    """
    count = job["requests"]
    shortest, longest = job["lengths"]
    lengths = [shortest + (longest - shortest) * number // (count - 1) for number in range(count)]
    random.Random(0).shuffle(lengths)
    prompts = [" ".join(f"{start + step}," for step in range(6)) for start in range(100, 100 + count)]
    runs = [(prompts[: job["slots"]], [longest] * job["slots"]), *[(prompts, lengths)] * job["repeats"]]
    return {"whole": timed(lambda: answer(*runs.pop(0)), job)}


def serve(works: Mapping[str, Callable[[Job], Timings]], *packages: str) -> None:
    job = json.loads(sys.argv[1])
    print(json.dumps({"timings": works[job["work"]](job), "versions": {name: version(name) for name in packages}}))
