"""Combines rows into a symbolic tensor, with the quickest of ONNX's ops that is right for repeated ids."""

import math

from fnmesh_worker.onnx.arrays import arange, cast, minimum, reshape, sliced
from fnmesh_worker.onnx.builder import BUILDER, NoFormError
from fnmesh_worker.onnx.values import FLOAT32, INT64, Dim, Dims, Value, as_vector, emit

# ScatterND adds rows of this width or more several times as fast as ScatterElements does.
_WIDE_ROW = 8
# Its threads race on repeated ids. It takes a second one from about 210,000 elements on, on any machine.
_SERIAL_ELEMENTS = 1 << 17


def refuse_many_rows(rows: Value, places: Dim, row: Dims) -> None:
    """Leaves it to NumPy to add many wide rows into some places, unless that is inside a loop or a branch.

    Where the number of rows is open, as it is for a batch of sentences, that of the places decides. Where
    both are open, as the edges and the nodes of a graph are, the rows count as many.
    """
    width = math.prod(row)
    size = rows.size if isinstance(rows.size, int) else places * width
    is_wide = rows.dtype.kind == "f" and isinstance(width, int) and width >= _WIDE_ROW
    are_many = not isinstance(size, int) or size > _SERIAL_ELEMENTS
    if is_wide and are_many and BUILDER.get().scope.parent is None:
        raise NoFormError("ONNX Runtime is slow to sum so many rows")


def scatter_rows(x: Value, ids: Value, rows: Value, reduction: str) -> Value:
    """Combines rows into `x`, in order."""
    count, width = ids.shape[0], math.prod(x.shape[1:])
    places = cast(ids, INT64)
    if reduction == "add" and x.dtype == FLOAT32 and isinstance(width, int) and width >= _WIDE_ROW:
        few = minimum(count, _SERIAL_ELEMENTS // width)
        first = [reshape(sliced(places, 0, 0, few), [few, 1]), sliced(rows, 0, 0, few)]
        x = emit("ScatterND", [x, *first], x.shape, reduction=reduction)
        if few == count:
            return x
        places, rows = sliced(places, 0, few, count), sliced(rows, 0, few, count)
    if width != 1:  # it scatters into a vector twice as fast
        places = reshape(places, [places.shape[0], 1]) * as_vector(width) + arange(width)
    flat = [reshape(tensor, [tensor.size]) for tensor in (x, places, rows)]
    return reshape(emit("ScatterElements", flat, [x.size], reduction=reduction), x.shape)
