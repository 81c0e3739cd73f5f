"""UniTok's perceptual term, against the `lpips` package, and the files that its weights come in."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from jaxmodels import InputError
from jaxmodels.layers.variables import named_variables
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.objectives.lpips import LpipsWeights
from tests.fixtures.seeded import seeded
from tests.support import FIXTURES, error, folder_of, recorded, write_shapes
from tests.training.rig import Rig, logged, objective, stop_at

LINEAR = FIXTURES / "lpips_linear.pth"
STARTS = (0, 4, 9, 16, 23)


@pytest.fixture(scope="module")
def tensors():
    """The state dict of the package's module, as record_lpips.py drew it."""
    shapes = {name[6:]: tuple(shape) for name, shape in recorded("lpips").items() if name.startswith("shape:")}
    drawn = {name: seeded(name.replace("lins.", "lin"), shape) * np.float32(2**0.5) for name, shape in shapes.items()}
    return {name: np.abs(values) if name.startswith("lin") else values for name, values in drawn.items()}


def written(tensors, file):
    save_file(tensors, file)
    return str(file)


@pytest.fixture(scope="module")
def whole(tensors, tmp_path_factory):
    return written(tensors, tmp_path_factory.mktemp("lpips") / "whole.safetensors")


@pytest.fixture(scope="module")
def vgg(tensors, tmp_path_factory):
    """As torchvision names it."""
    features = {re.sub(r"net\.slice\d", "features", name): each for name, each in tensors.items() if "slice" in name}
    return written(features | {"classifier.6.bias": np.zeros(1000)}, tmp_path_factory.mktemp("vgg") / "vgg.safetensors")


def network(*files):
    found = LpipsWeights(files).network()
    for name, variable in named_variables(module := nnx.clone(found.module)).items():
        variable.set_value(found.sources[name].read(np.dtype(np.float32)))
    return module


def test_the_distance_and_its_gradient_are_those_of_the_lpips_package(whole):
    def distances(module, pictures, targets):
        values, backward = jax.vjp(lambda pictures: module(pictures, targets), pictures)
        return values, backward(np.ones(len(targets), np.float32))[0]

    theirs, module, run = recorded("lpips"), network(whole), jax.jit(distances)
    values, gradient = run(module, theirs["pictures"], theirs["targets"])
    np.testing.assert_allclose(values, theirs["distances"], rtol=1e-5)
    assert error(gradient, theirs["gradient"]) < 5e-5
    values, gradient = run(module, theirs["targets"], theirs["targets"])
    assert values.max() < 1e-10 and np.isfinite(gradient).all()


def test_each_layout_gives_the_same_weights(tensors, whole, vgg, tmp_path):
    def from_zero(match):
        return f"slice{match[1]}.{int(match[2]) - STARTS[int(match[1]) - 1]}"

    renumbered = {re.sub(r"slice(\d)\.(\d+)", from_zero, name): each for name, each in tensors.items()}
    layouts = [whole], [vgg, str(LINEAR)], [written(renumbered, tmp_path / "renumbered.safetensors")]
    assert len({LpipsWeights(files).fingerprint() for files in layouts}) == 1


def test_bad_files_are_refused(vgg, tmp_path):
    alex = written({"lin1.model.1.weight": np.ones((1, 192, 1, 1))}, tmp_path / "alex.safetensors")
    other = written({"lin0.model.1.weight": np.ones((1, 64, 1, 1))}, tmp_path / "other.safetensors")
    (cut := tmp_path / "cut.pth").write_bytes(LINEAR.read_bytes()[:-100])
    for files, phrase in [
        (tmp_path / "absent.pth", "does not exist. Give it lpips_with_vgg.pth"),
        (LINEAR, "lacks VGG-16's convolutions"),
        (vgg, "lacks LPIPS's linear layers"),
        ([vgg, alex], r"lin1.model.1.weight of shape \[1, 192, 1, 1\], which LPIPS on VGG-16 does not have"),
        ([vgg, LINEAR, other], "different values for lin0"),
        ([vgg, cut], "is damaged"),
        (__file__, "is not a safetensors"),
        (True, "the path of a file"),
    ]:
        with pytest.raises(InputError, match=phrase):
            objective("unitok", lpips=files)
    with pytest.raises(InputError, match="--lpips is for UniTok"):
        objective("llama", lpips=vgg)


@pytest.mark.slow
def test_a_run_adds_the_term_and_resumes_only_with_the_same_weights(run, monkeypatch, whole, vgg, tmp_path):
    data, out = write_shapes(tmp_path / "data", 1, 0), tmp_path / "run"
    for caption in data.rglob("*.txt"):
        caption.unlink()
    usual = ("finetune", "--ckpt", folder_of("unitok"), "--data", data, "--steps", 3, "--batch-size", 1)
    usual += ("--train", "decoder", "--mesh", "data=1", "--dtype", "float32")
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        assert run(*usual, "--lpips", whole, "--out", out).status == 143
    other = written({f"lin{n}.model.1.weight": np.ones((1, min(64 << n, 512), 1, 1)) for n in range(5)}, tmp_path / "o")
    run(*usual, "--lpips", vgg, "--lpips", other, "--out", out).assert_refused("lpips was weights")
    assert run(*usual, "--lpips", vgg, "--lpips", LINEAR, "--out", out).status == 0
    assert "no perceptual term" in run(*usual, "--out", tmp_path / "plain").err
    first, plain = logged(out)[0], logged(tmp_path / "plain")[0]
    assert first["loss"] == pytest.approx(plain["loss"] + first["lpips"], rel=1e-5)
    assert first["gradient_norm"] != plain["gradient_norm"]
    assert 0 < logged(out)[2]["lpips"] < first["lpips"]


@pytest.mark.slow
@pytest.mark.sweep
def test_sharding_does_not_change_the_gradients(whole):
    rig = Rig("unitok", lpips=whole, batch_size=2, train="decoder")
    (whole_loss, one), (loss, split) = (rig.gradients(Devices.choose(each, False, 2)) for each in ("data=1", "fsdp=2"))
    assert loss == pytest.approx(whole_loss, rel=1e-5)
    assert error(*(np.concatenate([each.ravel() for each in found.values()]) for found in (split, one))) < 1e-4
