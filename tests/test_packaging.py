"""What the distributions declare agrees with the code. `make installs` builds and installs them."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
WHOLE, CLIENT = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "client"))
PACKAGES = {
    Path(path).name: ROOT / path for path in WHOLE["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
}
CLIENT_PACKAGES = CLIENT["tool"]["hatch"]["build"]["only-include"]
# Imported only by users who have them already, or who asked for an extra.
OPTIONAL = {"tensorflow", "keras", "psycopg", "ray", "sentencepiece", "ydf", "yggdrasil_decision_forests"}


def requirements(lines):
    return {canonicalize_name(each.name): each for each in map(Requirement, lines)}


def lowest(requirement):
    (bound,) = (Version(clause.version) for clause in requirement.specifier if clause.operator == ">=")
    return bound


def imported(packages):
    modules = set()
    for path in (path for package in packages for path in PACKAGES[package].rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, *packages, *OPTIONAL}


@pytest.mark.parametrize(
    ("project", "packages", "only_for_servers"),
    [(WHOLE, PACKAGES, set()), (CLIENT, CLIENT_PACKAGES, {"pythonjsonlogger"})],
    ids=["fnmesh", "fnmesh-client"],
)
def test_the_dependencies_are_what_the_code_imports(project, packages, only_for_servers):
    declared = requirements(project["project"]["dependencies"]).keys()
    providers = packages_distributions()
    used = set()
    for module in imported(packages) - only_for_servers:
        found = declared & {canonicalize_name(name) for name in providers.get(module, [module])}
        assert found, f"no dependency provides {module}"
        used |= found
    assert used == declared


def test_the_client_asks_for_nothing_newer_than_the_whole():
    whole = requirements(WHOLE["project"]["dependencies"])
    for name, requirement in requirements(CLIENT["project"]["dependencies"]).items():
        assert lowest(requirement) <= lowest(whole[name]), name
    for key in ("requires-python", "scripts"):
        assert CLIENT["project"][key] == WHOLE["project"][key]


def test_the_generated_code_accepts_the_lowest_protobuf():
    bound = lowest(requirements(CLIENT["project"]["dependencies"])["protobuf"])
    headers = [path.read_text() for path in PACKAGES["fnmesh_protos"].rglob("*_pb2.py")]
    assert {Version(re.search(r"Protobuf Python Version: (\S+)", text)[1]) for text in headers} == {bound}


def test_every_requirement_has_a_pin_that_meets_it():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[\w.]+", line)] == []
    pins = dict(line.split("==") for line in lines)
    extras = WHOLE["project"]["optional-dependencies"].values()
    for group in (WHOLE["project"]["dependencies"], *extras):
        for name, requirement in requirements(group).items():
            assert name == "fnmesh" or pins[name] in requirement.specifier, "run `make constraints`"


@pytest.mark.parametrize("package", PACKAGES)
def test_each_package_says_that_it_has_types(package):
    assert (PACKAGES[package] / "py.typed").exists()
