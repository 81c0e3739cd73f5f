"""The tutorials run as they are written, and the pages about the code stay true to it."""

import re
import shlex
from pathlib import Path

import pytest

import jaxmodels

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_tutorial_teaches_the_model_and_exports_it(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if language == "python":
            exec(code, {})
        else:
            results += [run(*shlex.split(line)[1:], "--json").json for line in code.splitlines()]
    before, after = (each["metrics"]["exact_match"]["value"] for each in results if "metrics" in each)
    assert before == 0
    assert after >= 0.8
    (reply,) = (each["text"] for each in results if "text" in each)
    assert reply == jaxmodels.load("merged").generate("Even or odd?", image="digits/1793.png").text == "even"
    assert Path("adapter/adapter_model.safetensors").is_file()


def run_python_of(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    exec(code, made := {})
    return made


def test_the_classifier_on_a_frozen_tower_learns_and_comes_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python_of("features.md")["accuracy"] >= 0.8


@pytest.mark.slow
def test_the_own_loop_teaches_the_model_and_saves_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = run_python_of("own-loop.md")
    assert made["scores"]["metrics"]["exact_match"]["value"] >= 0.8
    assert made["run"].losses[-1] < made["run"].losses[0]
    assert Path("adapter/adapter_model.safetensors").is_file()


def test_the_tpu_page_gives_the_runtime_version_of_each_kind():
    versions = dict(re.findall(r"^\| (v\d\w?) \| `(.+)` \|$", (ROOT / "tpu/README.md").read_text(), re.MULTILINE))
    assert versions == {
        "v4": "tpu-ubuntu2204-base",
        "v5e": "v2-alpha-tpuv5-lite",
        "v5p": "v2-alpha-tpuv5",
        "v6e": "v2-alpha-tpuv6e",
    }


@pytest.mark.parametrize("page", ["architecture", "extending"])
def test_a_page_about_the_code_names_no_path_that_is_gone(page):
    paths = set(re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / f"docs/{page}.md").read_text()))
    files = [
        f"/{file.relative_to(ROOT)}" for folder in ("jaxmodels", "tests") for file in (ROOT / folder).rglob("*.py")
    ]
    assert [path for path in paths if not any(f"/{path}" in file for file in files)] == []
    if page == "architecture":
        assert {f"{file.parent.name}/" for file in ROOT.glob("jaxmodels/*/__init__.py")} <= paths


def test_the_architecture_page_quotes_the_code_as_it_is():
    quotes = re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    assert len(quotes) == 6
    for file, code in quotes:
        source = "".join((ROOT / "jaxmodels" / file).read_text().split())
        assert all("".join(passage.split()) in source for passage in code.split("...\n")), file
