"""The decoding step of the whole Gemma 4 E2B, as XLA compiles it for an H100."""

import pytest

from benchmarks.decoding import abstract_decoder, needed_bytes, price_decoding
from jaxmodels.checkpoint.read.opening import open_without_weights
from jaxmodels.training.planning.gpu_node import GpuNode
from tests.support import needs_gpu_compiler


@needs_gpu_compiler
@pytest.mark.parametrize("batch", [1, 32])
def test_a_token_takes_few_kernels_and_moves_little_more_than_it_must_read(batch):
    module = abstract_decoder(open_without_weights("gemma4", None, None, blank=True))
    needed = needed_bytes(module, batch, 1024)
    # 2.28 billion weights, and the keys and values of 28 sliding layers and 7 global ones.
    assert needed == pytest.approx(2 * 2.28e9 + batch * 2 * 2 * (28 * 512 * 256 + 7 * 1024 * 512), rel=0.002)
    prices = price_decoding(module, batch, 1024, GpuNode("h100", 1))
    greedy = prices["greedy"]
    sampled = prices["top-k and top-p"]
    assert needed < greedy.bytes < sampled.bytes <= 1.2 * needed
    assert greedy.kernels < sampled.kernels < 800
    assert prices["searched"].kernels > sampled.kernels + 2 * 30
