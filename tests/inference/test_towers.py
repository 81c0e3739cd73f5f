import numpy as np
import pytest

from jaxmodels.inference import towers
from jaxmodels.layers.execution import executing
from tests.support import SQUARE, tiny


@pytest.mark.parametrize(("memory", "sizes"), [(10**12, [8]), (10**3, [1] * 8)])
def test_the_default_batch_shrinks_to_the_devices_memory(monkeypatch, memory, sizes):
    runner, seen, call = tiny("sapiens2")._runner, [], type(towers._apply).__call__
    media = [runner.prepare_media("image", SQUARE)] * 8
    (want,) = towers.run_frames(runner.module, media[:1])
    monkeypatch.setattr("jaxmodels.parallel.sharding.memory_of", lambda _: memory)
    monkeypatch.setattr(type(towers._apply), "__call__", lambda *given: seen.append(len(given[4][0])) or call(*given))
    with executing(frames=8):
        np.testing.assert_allclose(towers.run_frames(runner.module, media), [want] * 8, atol=1e-4)
    assert seen == sizes
