from importlib.metadata import version

import pytest

from jaxmodels.doctor import installation
from jaxmodels.doctor.installation import check_devices, check_plugins, check_versions

JAX = {"jax": version("jax"), "jaxlib": version("jaxlib")}


def test_this_environment_has_the_pinned_versions_and_a_newer_jax_is_named():
    assert check_versions(installation.versions()).ok
    found = check_versions(installation.versions() | {"jax": "0.12.2"})
    assert not found.ok
    assert f"jax is 0.12.2, and must be {JAX['jax']}" in found.detail


@pytest.mark.parametrize(
    ("left_behind", "extra"),
    [({"jax-cuda12-plugin": "0.7.2", "jax-cuda12-pjrt": "0.7.2"}, "cuda12"), ({"libtpu": "0.0.21"}, "tpu")],
)
def test_a_plugin_from_before_an_upgrade_is_named_with_its_cure(left_behind, extra):
    found = check_plugins(JAX | left_behind)
    assert not found.ok
    assert all(f"{name} is {number}" in found.detail for name, number in left_behind.items())
    assert f"pip install 'jax[{extra}]=={JAX['jax']}'" in found.detail


def test_a_matching_plugin_passes_and_two_clash():
    assert check_plugins(JAX | {"jax-cuda12-plugin": JAX["jaxlib"]}).ok
    both = dict.fromkeys(("jax-cuda12-plugin", "jax-cuda13-plugin"), JAX["jaxlib"])
    assert "clash" in check_plugins(JAX | both).detail


def test_attached_accelerators_are_counted_without_jax(tmp_path, monkeypatch):
    # Two v5e chips, and Google's network card.
    for slot, device in enumerate(("0x0063", "0x0063", "0x0042")):
        (folder := tmp_path / f"0000:00:0{slot}.0").mkdir()
        (folder / "vendor").write_text("0x1ae0\n")
        (folder / "device").write_text(f"{device}\n")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr(installation, "PCI_DEVICES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert installation.attached_accelerators() == {"tpu": 2, "gpu": 1}


@pytest.mark.parametrize(
    ("attached", "plugins", "cure"),
    [
        ({"gpu": 1}, {}, "`cuda` extra"),
        ({"tpu": 4}, {}, "`tpu` extra"),
        ({"tpu": 4}, {"libtpu": "1"}, "JAX_PLATFORMS=cpu"),
    ],
)
def test_an_accelerator_that_jax_does_not_see_is_named(attached, plugins, cure):
    found = check_devices(attached, ["cpu"], JAX | plugins)
    assert not found.ok
    assert "unseen by JAX" in found.detail and cure in found.detail
    assert check_devices(attached, [*attached], JAX | plugins).ok
