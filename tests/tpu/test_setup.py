"""setup.sh, and how launch.sh finds a Python, against Pythons that install nothing."""

import shutil
from pathlib import Path

import pytest

INSTALL = "-m pip install -e .[tpu]"


def installs():
    """What the stand-in Pythons and uv were asked to do since the last look."""
    file = Path.home() / "installs"
    lines = file.read_text().splitlines() if file.exists() else []
    file.unlink(missing_ok=True)
    return lines


def test_a_stock_vm_with_python_310_and_no_venv_module_gets_312_through_uv(cloud, checkout):
    assert cloud.shell(checkout / "tpu/setup.sh").status == 0
    fetch_uv, *rest = installs()
    assert fetch_uv.endswith("--target .venv-uv uv")
    assert rest == ["uv venv --seed --python 3.12 .venv", f"3.12 {INSTALL}"]
    assert cloud.shell(checkout / "tpu/setup.sh").status == 0
    assert installs() == [f"3.12 {INSTALL}"]


def test_an_environment_left_by_too_old_a_python_is_replaced(cloud, checkout):
    (checkout / ".venv/bin").mkdir(parents=True)
    shutil.copy(cloud.bin / "python3", checkout / ".venv/bin/python")
    assert cloud.shell(checkout / "tpu/setup.sh").status == 0
    assert installs()[-1] == f"3.12 {INSTALL}"


@pytest.mark.parametrize(("modules", "maker"), [("pip,ensurepip", "3.13 -m venv"), ("pip", "uv venv")])
def test_the_python_that_is_named_is_used_even_over_an_existing_environment(cloud, checkout, modules, maker):
    cloud.shell(checkout / "tpu/setup.sh")
    cloud.python("mine", "3.13", modules)
    assert cloud.shell(checkout / "tpu/setup.sh", PYTHON="mine").status == 0
    made, installed = installs()[-2:]
    assert (made[: len(maker)], installed) == (maker, f"3.13 {INSTALL}")


def test_what_cannot_be_set_up_is_explained(cloud, checkout):
    setup = checkout / "tpu/setup.sh"
    cloud.shell(setup, PYTHON="python3").assert_refused("older than 3.11", "Unset it")
    cloud.shell(setup, "--dryrun").assert_refused("Usage")
    cloud.python("python3", "3.10", "none")
    cloud.shell(setup).assert_refused("apt-get install python3-pip")
    cloud.python("python3", "3.10", "pip")
    Path("no-github").touch()
    cloud.shell(setup).assert_refused("reach GitHub", "set PYTHON")


def test_a_dry_run_changes_nothing(cloud, checkout):
    done = cloud.shell(checkout / "tpu/setup.sh", "--dry-run")
    assert (done.status, installs(), list(checkout.glob(".venv*"))) == (0, [], [])
    assert "uv venv --seed --python 3.12" in done.out


def test_the_launcher_installs_itself_without_libtpu_and_again_only_for_new_dependencies(cloud, checkout):
    def project_installs():
        done = cloud.shell(checkout / "tpu/job.sh", "status", "my-tpu", "my-zone", PYTHON="only-on-the-hosts")
        assert (done.status, done.out) == (0, f"The launcher ran in {checkout}/.venv-launcher.\n")
        return [line for line in installs() if "install -e" in line]

    assert project_installs() == ["3.12 -m pip install -e ."]
    assert project_installs() == []
    (checkout / "pyproject.toml").write_text("changed")
    assert project_installs() == ["3.12 -m pip install -e ."]
