"""Checks both modes of every op that TensorFlow can differentiate, on cases from the kernels' own tables.

By default each op takes its first two usable cases, and FNMESH_LONG_TESTS=1 takes them all.
"""

import inspect
import itertools
import os

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.ops import _gradient_registry

from fnmesh_graph import gradients, signatures
from fnmesh_graph.gradients.body import Body
from fnmesh_graph.graph import Node
from fnmesh_protos.errors import Error
from fnmesh_worker.execution.routine import CONTROL, Control, Routine, on_host
from tests.kernels import oracle

SMOOTH = (np.float32, np.float64, np.complex64, np.complex128)
# TensorFlow differentiates these and fnmesh refuses to.
REFUSED = {
    "IsotonicRegression",
    "MatrixSquareRoot",
    "SparseReduceSum",
    "SparseSoftmax",
    "StatelessRandomGammaV2",
    "StatelessRandomGammaV3",
    "StatelessParameterizedTruncatedNormal",
}
# Where TensorFlow is no oracle, and why.
SKIPPED = {
    "MaxPoolGradV2": "it gives zeros for the gradient of `grad`, unlike MaxPoolGrad",
    "DebugGradientIdentity": "its gradient needs TensorFlow's debugger",
    "XlaSharding": "its gradient works only in a graph",
    "ImageProjectiveTransformV2": "it approximates the gradient by the inverse warp",
    "ImageProjectiveTransformV3": "it approximates the gradient by the inverse warp",
    "BlockLSTM": "it drops the gradients of the gates",
    "BlockLSTMV2": "it takes the gates in the order of BlockLSTM",
    "MatrixDiagV2": "its gradient aligns the diagonals as V3 does, and the op does not",
    **dict.fromkeys(
        ["FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3"],
        "it credits x with the gradients of the saved statistics, which are inputs of their own",
    ),
}
# TensorFlow forgets to conjugate the complex gradients of these, so only real cases are compared.
UNCONJUGATED = {
    "SquaredDifference", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py", "TridiagonalSolve", "LogMatrixDeterminant",
    "EuclideanNorm",
}  # fmt: skip
# The cases in which TensorFlow's gradient is not the true one, or there is no true one.
UNTRUE = {
    "CropAndResize": lambda case: case.attrs.get("method") == "nearest" or case.inputs[0].dtype not in SMOOTH,
    "LogMatrixDeterminant": lambda case: is_singular(case.inputs[0]),
    "RGBToHSV": lambda case: not np.diff(np.sort(case.inputs[0])).all() or case.inputs[0].min() < 0,
    **dict.fromkeys(["RFFT", "IRFFT"], lambda case: case.inputs[1] == 1),
}
# TensorFlow drops all or part of the gradients of their other outputs.
FIRST_OUTPUT_ONLY = {
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    "SoftmaxCrossEntropyWithLogits",
    "CTCLoss",
}
# TensorFlow has a gradient function for these, and it gives nothing for any of their cases.
WITHOUT_GRADIENT = {
    "ArgMax", "ArgMin", "Ceil", "Eig", "Floor", "FloorDiv", "PreventGradient", "QuantizeAndDequantizeV4Grad",
    "Rint", "Round", "SparseDenseCwiseAdd", "SparseSparseMaximum", "SparseSparseMinimum", "TruncateDiv",
}  # fmt: skip
# Their gradient ops run on the host and have no gradient themselves.
REVERSE_ONLY = {"FractionalMaxPool", "FractionalAvgPool", "SparseFillEmptyRows", "SparseAdd"}


def is_singular(matrices):
    return np.any(np.linalg.matrix_rank(np.nan_to_num(matrices, posinf=0, neginf=0)) < matrices.shape[-1])


def has_gradient_in_tensorflow(op):
    return op in _gradient_registry.list() and _gradient_registry.lookup(op) is not None


SYMMETRIC = oracle.normal(3, 3) + oracle.normal(3, 3).T
# For ops whose own cases have no finite gradient, or results that are not unique.
EXTRA_CASES = [
    oracle.case("Zeta", [2.0, 3.5], [1.5, 0.7]),
    oracle.case("Polygamma", [1.0, 2.0], [1.5, 0.7]),
    oracle.case("Svd", oracle.normal(4, 3), compute_uv=False),
    oracle.case("SelfAdjointEigV2", SYMMETRIC, compute_v=False),
    oracle.case("StatelessParameterizedTruncatedNormal", [4], [1, 2], 0.0, 1.0, -1.0, 2.0),
    oracle.case("Qr", oracle.normal(4, 3)),
    oracle.case("RFFT2D", oracle.normal(4, 6), [4, 6]),
    oracle.case("IRFFT2D", oracle.normal(4, 4, dtype=np.complex64), [4, 6]),
]


def cases_by_op():
    found = {case.op: [case] for case in EXTRA_CASES}
    for module in oracle.family_modules():
        for case in getattr(module, "CASES", ()):
            if not isinstance(case, oracle.Case) or case.view or not has_gradient_in_tensorflow(case.op):
                continue
            inputs = oracle._flat(case.inputs)
            if any(isinstance(x, oracle.Var) for x in inputs) or case.op in SKIPPED:
                continue
            floats = [x for x in inputs if x.dtype in SMOOTH]
            if case.op in UNCONJUGATED and any(x.dtype.kind == "c" for x in floats):
                continue
            if (
                floats
                and all(x.size for x in inputs if x.dtype in SMOOTH or "Segment" in case.op)
                and not (case.op in UNTRUE and UNTRUE[case.op](case))
            ):
                found.setdefault(case.op, []).append(case)
    # What a gradient is at infinity is nobody's promise, so such a case is the last resort.
    return {op: [*itertools.filterfalse(has_extremes, cases)] or cases[:1] for op, cases in found.items()}


def has_extremes(case):
    return any(not np.isfinite(x).all() for x in oracle._flat(case.inputs) if x.dtype in SMOOTH)


CASES = cases_by_op()


def like(array, seed):
    return oracle.normal(*array.shape, dtype=array.dtype, seed=seed) if array.dtype in SMOOTH else array


def tensorflow_gradients(case):
    """The gradients of the outputs and, by position, those of the inputs. None if none is finite."""
    inputs = tf.nest.map_structure(tf.constant, case.inputs)
    sources = {i: x for i, x in enumerate(tf.nest.flatten(inputs)) if x.dtype in SMOOTH}
    op = oracle.raw_op(case.op)
    try:
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = tf.nest.flatten(op(**dict(zip(inspect.signature(op).parameters, inputs)), **case.attrs))
        seeds = [like(oracle._numpy(y), 1) for y in outputs]
        if case.op in FIRST_OUTPUT_ONLY:
            seeds[1:] = map(np.zeros_like, seeds[1:])
        targets = [(y, tf.constant(seed)) for y, seed in zip(outputs, seeds) if y.dtype in SMOOTH]
        found = (
            tape.gradient([y for y, _ in targets], sources, [seed for _, seed in targets]) if targets else {}
        )
    except (tf.errors.OpError, LookupError, NotImplementedError, ValueError, TypeError):
        return None
    found = {i: tf.convert_to_tensor(g).numpy() for i, g in found.items() if g is not None}
    # It forgets some broadcasts, and leaves a gradient uninitialized if the output is empty.
    is_sound = all(g.shape == sources[i].shape for i, g in found.items()) and any(seed.size for seed in seeds)
    return (seeds, found) if is_sound and any(np.isfinite(g).any() for g in found.values()) else None


def run_derived(case, mode, args):
    body, functions, attrs = Body(), gradients.Functions(None, lambda name: ""), oracle._node_attrs(case)
    inputs = [body.arg(x.dtype) for x in oracle._flat(case.inputs)]
    types = signatures.flat_dtypes(signatures.signature(case.op).output_arg, attrs)
    node = body.add(Node("op", case.op, tuple(x.ref for x in inputs), types, attrs))
    function = functions.define(body.graph(inputs, [body.value(ref) for ref in node.outputs]), "one", "op")
    CONTROL.set(Control())
    with np.errstate(all="ignore"):
        return [
            np.asarray(y)
            for y in Routine(functions.read(mode(functions, function)), compiled_if_needed)(args)
        ]


def compiled_if_needed(node):
    kernel = oracle.BoundKernel(node.op, node.attrs)
    if kernel.backend is oracle.Backend.XLA:
        return lambda inputs: [np.asarray(y) for y in oracle._run_compiled(kernel, inputs)]
    return on_host(node)


def inner(xs, ys):
    return sum(np.vdot(x, y).real for x, y in zip(xs, ys) if x.dtype in SMOOTH)


@pytest.mark.parametrize("op", CASES)
def test_gradient_matches_tensorflow(op):
    usable = ((case, *answer) for case in CASES[op] if (answer := tensorflow_gradients(case)))
    chosen = list(itertools.islice(usable, None if os.environ.get("FNMESH_LONG_TESTS") else 2))
    assert bool(chosen) != (op in WITHOUT_GRADIENT)
    for case, seeds, wanted in chosen:
        try:
            check(case, seeds, wanted)
        except BaseException as failure:
            failure.add_note(f"for {case.inputs} {case.attrs}")
            raise


def test_the_tables_of_the_kernels_are_found():
    assert len(CASES) > 250


def check(case, seeds, wanted):
    op, inputs = case.op, oracle._flat(case.inputs)
    if op in REFUSED:
        with pytest.raises(Error, match="has no gradient"):
            run_derived(case, gradients.vjp, [*inputs, *seeds])
        return
    found = run_derived(case, gradients.vjp, [*inputs, *seeds])
    for i, want in wanted.items():
        finite = np.isfinite(want)
        oracle.assert_same(found[i][finite], want[finite], max(case.tolerance or 0, 1e-3))
    # Forward mode is the adjoint of the reverse mode that was just checked.
    if op in gradients.registry.GRADIENTS and all(np.isfinite(g).all() for g in found if g.dtype in SMOOTH):
        tangents = [
            like(x, 2) if i in wanted or x.dtype not in SMOOTH else np.zeros_like(x)
            for i, x in enumerate(inputs)
        ]
        try:
            pushed = run_derived(case, gradients.jvp, [*inputs, *tangents])[len(seeds) :]
        except Error as error:
            assert op in REVERSE_ONLY, error
            return
        assert inner(seeds, pushed) == pytest.approx(inner(found, tangents), rel=1e-3, abs=1e-3)


def test_a_declared_rule_serves_both_modes(monkeypatch):
    monkeypatch.setattr(gradients.registry, "GRADIENTS", {})

    @gradients.gradient("Sin")
    def steep(op, g):
        return [g * op.inputs[0] * 3]

    case, args = oracle.case("Sin", 2.0), [np.float32(2), np.float32(5)]
    assert run_derived(case, gradients.vjp, args) == [30]
    assert run_derived(case, gradients.jvp, args)[1] == 30
    with pytest.raises(ValueError, match="Sin already has a gradient rule"):
        gradients.gradient("Sin")(lambda op, g: [g])
