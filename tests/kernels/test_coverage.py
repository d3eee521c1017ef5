from fnmesh_worker.kernels import load_all
from fnmesh_worker.kernels.registry import KERNELS
from tests.kernels.oracle import family_modules


def test_every_op_has_a_case():
    """A test module lists its ops in `CASES`, or in `ALSO_TESTED` if a table cannot test them."""
    load_all()
    tested = set()
    for module in family_modules():
        tested.update((case.op for case in getattr(module, "CASES", ())), getattr(module, "ALSO_TESTED", ()))
    ours = {op for op, kernel in KERNELS.items() if kernel.function.__module__.startswith("fnmesh_worker.")}
    # TensorFlow lacks the ops that the passes add, so the tests of each pass cover those.
    assert {op for op in ours - tested if not op.startswith("_")} == set()
