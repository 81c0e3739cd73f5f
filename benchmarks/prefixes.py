"""Measures what the prefix cache saves: in a chat's second turn through the server, and in `eval` with a shared prompt.

python -m benchmarks.prefixes turns MODEL
python -m benchmarks.prefixes eval MODEL OTHER_CHECKOUT [TASK...]
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import openai

from jaxmodels.checkpoint.read.opening import open_checkpoint

REPEATS = 3
ROWS = 100
TOPICS = ("specialnames", "compound", "types", "formatstrings")
OWN_CHECKOUT = Path(__file__).parents[1]


def document(model: str, topic: str, tokens: int) -> str:
    tokenizer = open_checkpoint(model).tokenizer
    return tokenizer.decode(tokenizer.encode(" ".join(topics[topic].split()), start=False)[:tokens])


def timed_turn(client: openai.OpenAI, model: str, messages: list[dict[str, str]]) -> tuple[float, str]:
    """Returns the seconds to the first token, and the reply."""
    started = time.perf_counter()
    chunks = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=32, stream=True)
    first_chunk = next(chunks)
    seconds = time.perf_counter() - started
    return seconds, "".join(chunk.choices[0].delta.content or "" for chunk in (first_chunk, *chunks))


def turns(model: str) -> None:
    command = [sys.executable, "-m", "jaxmodels", "serve", "--ckpt", model, "--port", "0", "--json"]
    pairs = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = openai.OpenAI(base_url=json.loads(server.stdout.readline())["url"], api_key="none")
            for topic in TOPICS[: 1 + REPEATS]:
                messages = [{"role": "user", "content": f"{document(model, topic, 2000)}\n\nWhat is this about?"}]
                first, reply = timed_turn(client, model, messages)
                messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Give an example."}]
                second, _ = timed_turn(client, model, messages)
                pairs.append((first, second))
        finally:
            server.terminate()
    pairs = pairs[1:]  # The first pair compiles.
    shares = [round(second / first, 3) for first, second in pairs]
    first, second = (round(statistics.median(seconds), 2) for seconds in zip(*pairs, strict=True))
    print(json.dumps({"first_turn_seconds": first, "second_turn_seconds": second, "shares": shares}))


def timed_eval(checkout: Path, *arguments: str) -> tuple[float, dict]:
    """Returns the whole command's CPU seconds, and its metrics."""
    command = [sys.executable, "-m", "jaxmodels", "eval", "--json", *arguments]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, json.loads(output)["metrics"]


def evaluation(model: str, other_checkout: str, *tasks: str) -> None:
    shared = document(model, TOPICS[0], 1000)
    questions = [f"{shared}\n\nQuestion: What is {number} plus 1?\nAnswer:" for number in range(ROWS)]
    rows_of = {
        "exact-match": [{"prompt": prompt, "answer": str(number + 1)} for number, prompt in enumerate(questions)],
        "multiple-choice": [
            {"prompt": prompt, "choices": [f"It is {number + more}." for more in range(4)], "answer": 1}
            for number, prompt in enumerate(questions)
        ],
    }
    with tempfile.TemporaryDirectory() as folder:
        for task in tasks or rows_of:
            rows = rows_of[task]
            data = Path(folder, f"{task}.jsonl")
            data.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            arguments = ["--ckpt", model, "--task", task, "--data", str(data)]
            if task == "exact-match":
                arguments += ["--max-new-tokens", "8"]
            result = {"task": task}
            for name, checkout in ("ours", OWN_CHECKOUT), ("other", Path(other_checkout)):
                timed_eval(checkout, *arguments, "--limit", str(8 + ROWS % 8))  # Compiles a last batch too.
                seconds, metrics = timed_eval(checkout, *arguments)
                result[name] = {"cpu_seconds": round(seconds, 1), "metrics": metrics}
            result["speed_up"] = round(result["other"]["cpu_seconds"] / result["ours"]["cpu_seconds"], 2)
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    {"turns": turns, "eval": evaluation}[sys.argv[1]](*sys.argv[2:])
