"""The packages stay easy to find one's way in. import-linter holds their layers."""

import ast
import graphlib
from collections import Counter

from tests.test_packaging import PACKAGES

MODULES = {
    ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in PACKAGES.values()
    for path in folder.rglob("*.py")
}


def imports_of(path):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_no_module_is_part_of_an_import_cycle():
    graph = {name: MODULES.keys() & imports_of(path) for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_folder_holds_more_than_15_modules():
    sizes = Counter(path.parent for path in MODULES.values() if not path.name.startswith("__"))
    assert not {folder: size for folder, size in sizes.items() if size > 15}
