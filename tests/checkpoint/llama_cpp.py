"""Runs llama.cpp's programs for the tests that compare with them."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmodels
from tests.support import error

LLAMA_CPP = os.environ.get("LLAMA_CPP")
AWKWARD_TEXT = "The café's river rose 1234 cm.\n\n  Isn't it  high? 水 ok"
# Its defaults round the KV cache to float16.
_EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1)


def needs_llama_cpp(test):
    reason = "LLAMA_CPP names the folder of llama.cpp's programs"
    return pytest.mark.reference(pytest.mark.skipif(not LLAMA_CPP, reason=reason)(test))


def _command(tool, *arguments):
    return [Path(LLAMA_CPP, f"llama-{tool}"), *map(str, arguments)]


def llama_cpp(tool, *arguments):
    return subprocess.run(_command(tool, *arguments), check=True, capture_output=True).stdout


def last_logits(file, folder, *flags):
    """Returns those after AWKWARD_TEXT, and leaves its tokens in the folder."""
    saving = ("--save-logits", "--logits-output-dir", folder, "--tensor-filter", "none")
    llama_cpp("debug", "-m", file, "-p", AWKWARD_TEXT, "--no-escape", *saving, *_EXACT, *flags)
    return np.fromfile(folder / f"llamacpp-{file.stem}.bin", np.float32)


def logits_error(plain, kind, folder):
    """Both sides run what llama.cpp quantises `plain` to. Checks the tokens, and returns the last logits' error."""
    file, expanded = folder / f"{kind}.gguf", folder / "expanded.gguf"
    llama_cpp("quantize", plain, file, kind)
    # llama.cpp rounds activations beside quantised weights, so it runs its own expansion of them.
    llama_cpp("quantize", "--allow-requantize", file, expanded, "F32")
    theirs = last_logits(expanded, folder)
    model = jaxmodels.load(file, dtype="float32")
    ids = model.tokenizer.encode(AWKWARD_TEXT)
    assert ids == np.fromfile(folder / "llamacpp-expanded-tokens.bin", np.int32).tolist()
    logits = jax.jit(type(model.module).__call__)(model.module, np.array([ids]))[0, -1]
    return error(logits, theirs)


@contextlib.contextmanager
def llama_server(folder, *flags):
    """Serves the folder's two files on loopback, and yields a function that sends a request."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    files = ("-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf")
    command = _command(
        "server", *files, "--host", "127.0.0.1", "--port", port, "-np", 1, "--no-warmup", *_EXACT, *flags
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        with opener.open(f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode(), timeout=60) as reply:
            return json.load(reply)

    with subprocess.Popen(command) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "llama-server has stopped."
                with contextlib.suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.kill()
