"""Measures how much one reply under a schema slows the other rows of its batch, in the process's CPU time.

python -m benchmarks.structured MODEL [ROWS...]
"""

import json
import statistics
import sys
import time

import jaxmodels
from jaxmodels.inference.engine import Engine
from jaxmodels.inference.requests import Request
from jaxmodels.inference.runner import Runner

NEW_TOKENS = 33
REPEATS = 5
PROMPT = "List the ports of Scotland as JSON, with a note on each."
PORT = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "berths": {"type": "integer"}, "note": {"type": "string"}},
    "required": ["name", "berths", "note"],
    "additionalProperties": False,
}
# Too long to end, so that the constraint holds in every step that is timed.
SCHEMA = {"type": "array", "items": PORT, "minItems": NEW_TOKENS}


def seconds_per_step(runner: Runner, rows: int, last_row: Request) -> float:
    """Times the decoding steps. Without a constraint they are all one call, which is the quickest way to decode."""
    prompt = runner.prompt(PROMPT)
    options = Request(max_new_tokens=NEW_TOKENS, temperature=0)
    generations = [runner.generation(prompt, options) for _ in range(rows - 1)]
    generations.append(runner.generation(prompt, options | last_row))
    engine = Engine(runner.module, runner.devices, stop_ids=(), slots=rows, streams=False)
    engine.waiting.extend(generations)
    # A first step of one token takes the prefill out of the timing.
    tokens_per_call, engine._tokens_per_call = engine._tokens_per_call, 1
    list(engine.step(interleaves=False))
    engine._tokens_per_call = tokens_per_call
    started = time.process_time()
    list(engine.run([]))
    return (time.process_time() - started) / (NEW_TOKENS - 1)


def main(model: str, *row_counts: str) -> None:
    runner = jaxmodels.load(model, parts=["decoder"])._runner
    started = time.process_time()
    runner.generation(runner.prompt(PROMPT), Request(schema=SCHEMA))
    print(json.dumps({"first_schema_seconds": round(time.process_time() - started, 2)}))
    for rows in map(int, row_counts or ["8"]):
        seconds_per_step(runner, rows, Request())  # Compiles.
        pairs = [
            (seconds_per_step(runner, rows, Request()), seconds_per_step(runner, rows, Request(schema=SCHEMA)))
            for _ in range(REPEATS)
        ]
        slowdowns = [constrained / free - 1 for free, constrained in pairs]
        result = {
            "rows": rows,
            "free_ms": round(1000 * statistics.median(free for free, _ in pairs), 1),
            "constrained_ms": round(1000 * statistics.median(constrained for _, constrained in pairs), 1),
            "slowdown": round(statistics.median(slowdowns), 3),
            "slowdown_range": [round(min(slowdowns), 3), round(max(slowdowns), 3)],
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
