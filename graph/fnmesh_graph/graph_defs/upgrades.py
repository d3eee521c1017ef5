"""Replaces old ops with plain modern equivalents."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fnmesh_graph.graph_defs.catalog import REF_TABLES, Catalog
from fnmesh_graph.graph_defs.nodes import ImportedNode
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos import dtypes

_ONCE_BATCH = (
    "Cholesky", "CholeskyGrad", "FFT", "FFT2D", "FFT3D", "IFFT", "IFFT2D", "IFFT3D", "MatrixBandPart",
    "MatrixDeterminant", "MatrixDiag", "MatrixDiagPart", "MatrixInverse", "MatrixSetDiag", "MatrixSolve",
    "MatrixSolveLs", "MatrixTriangularSolve", "SelfAdjointEigV2", "Svd",
)  # fmt: skip
_REF_TABLE_OPS = (
    *REF_TABLES, "InitializeTable", "InitializeTableFromTextFile", "LookupTableExport", "LookupTableFind",
    "LookupTableImport", "LookupTableInsert", "LookupTableSize",
)  # fmt: skip
_RENAMED = {
    **{f"Batch{op}": op for op in _ONCE_BATCH},
    **{op: f"{op}V2" for op in _REF_TABLE_OPS},
    "Inv": "Reciprocal",
    "InvGrad": "ReciprocalGrad",
}


def _top_k(node: ImportedNode, catalog: Catalog) -> Iterator[ImportedNode]:
    yield (k := node.constant("k", np.array(catalog.attr(node, "k").i).astype(np.int32)))
    yield node.becoming(
        "TopKV2", *node.inputs, k.output, T=node.attrs["T"], sorted=catalog.attr(node, "sorted")
    )


def _batch_norm(node: ImportedNode, catalog: Catalog) -> Iterator[ImportedNode]:
    x, mean, variance, offset, gain = node.inputs
    dtype = node.attrs["T"]
    small = np.array(catalog.attr(node, "variance_epsilon").f, dtypes.from_enum(dtype.type))
    yield (epsilon := node.constant("epsilon", small))
    yield (padded := node.helper("variance", "AddV2", variance, epsilon.output, T=dtype))
    yield (scale := node.helper("rsqrt", "Rsqrt", padded.output, T=dtype))
    if catalog.attr(node, "scale_after_normalization").b:
        yield (scale := node.helper("scale", "Mul", scale.output, gain, T=dtype))
    yield (centred := node.helper("centred", "Sub", x, mean, T=dtype))
    yield (scaled := node.helper("scaled", "Mul", centred.output, scale.output, T=dtype))
    yield node.becoming("AddV2", scaled.output, offset, T=dtype)


def _quantize(node: ImportedNode, catalog: Catalog) -> Iterator[ImportedNode]:
    dtype = dtypes.from_enum(node.attrs["T"].type)
    ends = [
        node.constant(end, np.array(catalog.attr(node, end).f, dtype)) for end in ("input_min", "input_max")
    ]
    yield from ends
    kept = {name: catalog.attr(node, name) for name in ("T", "signed_input", "num_bits", "range_given")}
    yield node.becoming("QuantizeAndDequantizeV2", *node.inputs, *(end.output for end in ends), **kept)


def _accumulate(node: ImportedNode, catalog: Catalog) -> Iterator[ImportedNode]:
    yield node.becoming("AddN", *node.inputs, T=node.attrs["T"], N=node.attrs["N"])


_REWRITTEN: dict[str, Callable[[ImportedNode, Catalog], Iterator[ImportedNode]]] = {
    "TopK": _top_k,
    "BatchNormWithGlobalNormalization": _batch_norm,
    "QuantizeAndDequantize": _quantize,
    "AccumulateNV2": _accumulate,
}
OPS = frozenset({*_RENAMED, *_REWRITTEN})


def upgrade(cut: Cut, catalog: Catalog) -> Cut:
    nodes: list[ImportedNode] = []
    for node in cut.nodes:
        if node.op in _REWRITTEN:
            nodes += _REWRITTEN[node.op](node, catalog)
        elif node.op == "PlaceholderWithDefault":
            nodes.append(node.becoming("Identity", *node.inputs))
        else:
            nodes.append(replace(node, op=_RENAMED[node.op]) if node.op in _RENAMED else node)
    return cut._replace(nodes=nodes)
