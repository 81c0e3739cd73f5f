import numpy as np
import pytest

from benchmarks.random_checkpoint import known_statistics, random_tensor
from jaxmodels.models.tables.links import Link

# A norm with outliers, a lopsided matrix, a constant and a clip bound.
ROWS = [("norm", (1536,), 8, 18, -2, 240), ("w", (64, 96), -0.01, 0.03, -0.09, 0.045)]
ROWS += [("k_norm", (256,), 0.125, 0, 0.125, 0.125), ("input_min", (), -12.5, 0, -12.5, -12.5)]


@pytest.mark.parametrize(("name", "shape", "mean", "std", "low", "high"), ROWS)
def test_random_weights_follow_their_statistics(monkeypatch, tmp_path, name, shape, mean, std, low, high):
    (folder := tmp_path / "gemma4-e2b-it").mkdir()
    (folder / "statistics.tsv").write_text(f"name\tmean\tstd\tmin\tmax\n{name}\t{mean}\t{std}\t{low}\t{high}\n")
    monkeypatch.setenv("WEIGHT_STATISTICS", str(tmp_path))
    assert not known_statistics("gemma4-e4b")
    values = random_tensor(Link("", shape, name), known_statistics("gemma4")[name]).read().astype(np.float32)
    assert values.shape == shape
    assert [values.mean(), values.std()] == pytest.approx([mean, std], abs=0.02 * std)
    assert [values.min(), values.max()] == pytest.approx([low, high], rel=0.01)
