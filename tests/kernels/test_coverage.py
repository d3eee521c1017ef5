import importlib
from pathlib import Path

from fnmesh_worker.kernels import load_all
from fnmesh_worker.kernels.registry import KERNELS


def test_every_op_has_a_case():
    """A test module lists its ops in `CASES`, or in `ALSO_TESTED` if a table cannot test them."""
    load_all()
    tested = set()
    for path in Path(__file__).parent.glob("*/test_*.py"):
        module = importlib.import_module(f"tests.kernels.{path.parent.name}.{path.stem}")
        tested.update((case.op for case in getattr(module, "CASES", ())), getattr(module, "ALSO_TESTED", ()))
    ours = {op for op, kernel in KERNELS.items() if kernel.function.__module__.startswith("fnmesh_worker.")}
    # TensorFlow lacks the ops that the passes add, so the tests of each pass cover those.
    assert {op for op in ours - tested if not op.startswith("_")} == set()
