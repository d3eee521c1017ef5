"""Combines rows into a symbolic tensor, with the quickest of ONNX's ops that is right for repeated ids."""

import math

from fnmesh_worker.onnx.arrays import arange, cast, minimum, reshape, sliced
from fnmesh_worker.onnx.values import FLOAT32, INT64, Value, as_vector, emit

# ScatterND adds rows of this width or more several times as fast as ScatterElements does.
WIDE_ROW = 8
# Its threads race on repeated ids. It takes a second one from about 210,000 elements on, on any machine.
SERIAL_ELEMENTS = 1 << 17


def scatter_rows(x: Value, ids: Value, rows: Value, reduction: str) -> Value:
    """Combines rows into `x`, in order."""
    count, width = ids.shape[0], math.prod(x.shape[1:])
    places = cast(ids, INT64)
    if reduction == "add" and x.dtype == FLOAT32 and isinstance(width, int) and width >= WIDE_ROW:
        few = minimum(count, SERIAL_ELEMENTS // width)
        first = [reshape(sliced(places, 0, 0, few), [few, 1]), sliced(rows, 0, 0, few)]
        x = emit("ScatterND", [x, *first], x.shape, reduction=reduction)
        if few == count:
            return x
        places, rows = sliced(places, 0, few, count), sliced(rows, 0, few, count)
    if width != 1:  # it scatters into a vector twice as fast
        places = reshape(places, [places.shape[0], 1]) * as_vector(width) + arange(width)
    flat = [reshape(tensor, [tensor.size]) for tensor in (x, places, rows)]
    return reshape(emit("ScatterElements", flat, [x.size], reduction=reduction), x.shape)
