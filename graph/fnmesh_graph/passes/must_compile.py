"""What a function with `_XlaMustCompile`, which `jit_compile=True` sets, may hold.

The ops that XLA has are in `xla_ops.txt`, which `scripts/generate_xla_ops.py` writes.
"""

import functools
from collections.abc import Sequence
from importlib.resources import files

from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid

ATTR = "_XlaMustCompile"
# They only carry the text of an assertion.
_MESSAGE_OPS = frozenset({"Const", "Identity", "Assert"})


@functools.cache
def _xla_ops() -> frozenset[str]:
    return frozenset((files(__package__) / "xla_ops.txt").read_text().split())


def require_compilable(function: str, op: str, types: Sequence[DType]) -> None:
    """`types` are those of the op's inputs and outputs."""
    if op in _xla_ops() and (op in _MESSAGE_OPS or STRING not in types):
        return
    raise invalid(
        f"{function!r} must be compiled ({ATTR}), but XLA cannot run {op}"
        f"{' on strings' if STRING in types else ''}; move that op out of the function, or drop jit_compile"
    )
