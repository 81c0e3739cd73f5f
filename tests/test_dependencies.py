import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, extra in project["optional-dependencies"].items() if name != "test" for each in extra]
    declared = {canonicalize_name(Requirement(each).name) for each in [*project["dependencies"], *extras]}
    modules = {name.partition(".")[0] for file in ROOT.glob("jaxmodels/**/*.py") for name in imported_by(file)}
    providers = packages_distributions()
    undeclared = [
        module
        for module in modules - sys.stdlib_module_names - {"jaxmodels"}
        if not declared & {*map(canonicalize_name, providers.get(module, [module]))}
    ]
    assert undeclared == []
