import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from jaxmodels import InputError
from jaxmodels.formats import read_tensors
from tests.support import FIXTURES

SAVED = FIXTURES / "training.pth"


def rewritten(file, change):
    with zipfile.ZipFile(SAVED) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return file


def test_the_weights_are_found_among_options_and_optimiser_state():
    values = np.arange(24.0).reshape(4, 6)
    found = {name: tensor.read().astype(float) for name, tensor in read_tensors(SAVED).tensors.items()}
    np.testing.assert_equal(
        found, {"whole": values, "turned": values.T, "part": values[1:3, 2:], "scalar": 7, "narrow": values}
    )


def test_a_pickle_that_names_anything_else_is_refused_unexecuted(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    file = rewritten(tmp_path / "x.pth", lambda name, data: pickle.dumps(Touch()) if name.endswith(".pkl") else data)
    with pytest.raises(InputError, match="Nothing in it was run"):
        read_tensors(file)
    assert not (tmp_path / "ran").exists()


def test_a_short_storage_and_a_cut_file_are_refused(tmp_path):
    (cut := tmp_path / "cut.pth").write_bytes(SAVED.read_bytes()[:900])
    for file in (cut, rewritten(tmp_path / "x.pth", lambda name, data: data[:8] if "/data/" in name else data)):
        with pytest.raises(InputError, match="is damaged"):
            read_tensors(file)
