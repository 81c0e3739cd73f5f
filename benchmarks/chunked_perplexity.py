"""Scores a text as `llama-perplexity -c 512` does, so that the two can be compared on the same tokens.

python -m benchmarks.chunked_perplexity TEXT CHUNKS CKPT [CKPT ...]

The text is cut into chunks of 512 tokens, and the last 255 of each are scored. It suits models with no start token.
"""

import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxmodels

_CHUNK = 512


@jax.jit
def _loss(module: Any, tokens: jax.Array) -> jax.Array:
    logits = module(tokens[None])[0, _CHUNK // 2 : -1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[_CHUNK // 2 + 1 :]).mean()


def main(text_file: str, chunk_count: str, *checkpoints: str) -> None:
    for checkpoint in checkpoints:
        model = jaxmodels.load(checkpoint, dtype="float32", quant="clamp")
        ids = model.tokenizer.encode(Path(text_file).read_text())
        chunks = np.array(ids[: int(chunk_count) * _CHUNK]).reshape(-1, _CHUNK)
        perplexity = np.exp(np.mean([_loss(model.module, chunk) for chunk in chunks]))
        print(f"{checkpoint}: {perplexity:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
