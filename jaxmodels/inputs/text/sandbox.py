"""Renders Jinja in a worker process whose time and memory are limited.

Jinja's sandbox keeps a template from Python's internals, but not from running without end or filling the memory. One
filter, method or operator can do either in a single call, and only another process can be stopped inside a call.
"""

import atexit
import contextlib
import json
import os
import queue
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from jaxmodels import limits

_IDLE_WORKERS: defaultdict[int, queue.SimpleQueue[subprocess.Popen[str]]] = defaultdict(queue.SimpleQueue)
"""By the id of the process that owns them, so that a fork does not share its parent's."""


class LimitError(jinja2.TemplateError):
    """The template asked for more than `limits` allows."""


def render(text: str, variables: Mapping[str, Any]) -> str:
    """Renders a template. Any failure is a `TemplateError`."""
    request = json.dumps([text, variables, limits.TEMPLATE_SECONDS, limits.TEMPLATE_CHARACTERS], default=_as_json)
    start = time.monotonic()
    line = _ask_worker(request)
    if not line:
        late = time.monotonic() - start >= limits.TEMPLATE_SECONDS
        raise LimitError(f"it takes over {limits.TEMPLATE_SECONDS:g} s" if late else "the process that runs it died")
    outcome, answer = json.loads(line)
    if outcome == "limit":
        raise LimitError(answer)
    if outcome == "error":
        raise jinja2.TemplateError(answer)
    return answer


def _as_json(value: Any) -> Any:
    """Converts objects, such as a client library's tool calls. Jinja reads `call.name` from a dictionary too."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    attributes = {name: field for name, field in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return attributes or str(value)


def _ask_worker(request: str) -> str:
    """Gives the worker's line of answer, or nothing if it has ended."""
    idle = _IDLE_WORKERS[os.getpid()]
    line = ""
    try:
        worker = idle.get_nowait()
    except queue.Empty:
        worker = _start_worker()
    assert worker.stdin and worker.stdout
    try:
        with contextlib.suppress(BrokenPipeError):
            print(request, file=worker.stdin, flush=True)
            line = worker.stdout.readline()
    finally:
        # After Ctrl-C too, or the next request would get this one's answer.
        if line.endswith("\n"):
            idle.put(worker)
        else:
            line = ""
            _stop(worker)
    return line


def _start_worker() -> subprocess.Popen[str]:
    """Starts a worker, which ends when its input closes. There are as many as the threads that render at once."""
    worker = subprocess.Popen(
        # -P keeps the script's neighbours, such as sentencepiece.py, from being imported in place of libraries.
        [sys.executable, "-P", Path(__file__).with_name("sandbox_worker.py"), str(limits.TEMPLATE_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # Ctrl-C is for the program, which may need more prompts before it can save and stop.
    )
    atexit.register(_stop, worker)
    return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()
