import math
import re

import jax
import numpy as np
import pytest

from jaxmodels.inference import passes
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import RowRequest
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.parallel.sharding import Devices
from tests.inference.test_engine import assert_same, slow
from tests.support import tiny

GREEDY = {"temperature": 0, "max_new_tokens": 3}


@pytest.mark.parametrize(("family", "chips"), [("gemma4", 4), slow("llama", 2), slow("qwen3_5", 2)])
@pytest.mark.parametrize("rows", [slow(1), 2])
def test_under_tensor_parallelism_each_chip_holds_its_share_of_the_cache(family, chips, rows):
    """Gemma 4's one key head cannot be split, so its entries are. One row has a whole cache, and two have pages."""
    one = tiny(family)._runner
    devices = Devices.choose(f"tensor={chips}", False, None, jax.devices()[:chips])
    runner = Runner(one.checkpoint, np.dtype("float32"), ["decoder"], devices)
    prompts = [Prompt(tuple(range(20, 40 + row))) for row in range(rows)]
    generations = [runner.generation(prompt, GREEDY) for prompt in prompts]
    engine = runner.engine(rows)
    engine.waiting.extend(generations)
    list(engine.step(interleaves=False))
    session = engine._batch.session
    cache = session.snapshot().cache
    arrays = [array for array in jax.tree.leaves(cache) if array.ndim == 4]
    assert {array.size // array.addressable_shards[0].data.size for array in arrays} == {chips}

    inputs = session.decode_inputs({0: RowRequest(5, 1, generations[0].settings)})
    with devices.scope():
        stop_ids = np.array(sorted(one.checkpoint.stop_ids), np.int32)
        program = passes.decode.jitted.lower(session._flat, cache, inputs, stop_ids).compile().as_text()
    moved = re.findall(r"= \(?f32\[([\d,]+)\]\S* all-(?:gather|to-all|reduce)", program)
    largest_shard = max(array.size for array in arrays) // chips
    assert max(math.prod(map(int, shape.split(","))) for shape in moved) < largest_shard

    list(engine.run([]))
    expected = one.replies([one.generation(prompt, GREEDY) for prompt in prompts], rows, 1)
    assert_same([generation.reply for generation in generations], expected)
