"""llama.cpp's server on loopback, with a client for each of its slots."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2
import tenacity

from benchmarks.worker import Job, Timings, serve, timed_mix

_TOKENS_PER_SLOT = 512


def mixed_lengths(job: Job) -> Timings:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        slots = job["slots"]
    flags = {"-m": job["file"], "--port": port, "-np": slots, "-c": slots * _TOKENS_PER_SLOT, "-t": job["threads"]}
    command = [job["server"], "--host", "127.0.0.1", *(str(word) for pair in flags.items() for word in pair)]
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)

    def complete(prompt: str, length: int) -> int:
        body = {"prompt": prompt, "n_predict": length, "temperature": 0, "ignore_eos": True, "cache_prompt": False}
        return client.post("/completion", json=body).json()["tokens_predicted"]

    def answer(prompts: list[str], lengths: list[int]) -> None:
        with ThreadPoolExecutor(slots) as pool:
            assert list(pool.map(complete, prompts, lengths)) == lengths

    with client, subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            until_ready = tenacity.Retrying(wait=tenacity.wait_fixed(0.5), stop=tenacity.stop_after_delay(120))
            until_ready(lambda: client.get("/health").raise_for_status())
            return timed_mix(answer, job)
        finally:
            server.terminate()


if __name__ == "__main__":
    serve({"mixed_lengths": mixed_lengths})
