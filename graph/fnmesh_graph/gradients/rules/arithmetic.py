"""Sums and products, which need not keep their inputs, and the ties and kinks where JAX chooses otherwise."""

from fnmesh_graph.gradients.body import Value
from fnmesh_graph.gradients.registry import Gradients, Site, constant, gradient, linear, multilinear

constant("Floor", "Ceil", "Round", "Rint", "Sign", "FloorDiv", "TruncateDiv", "Range", "LinSpace")
linear("Neg", "Cast", "Sum", "Mean")
linear("AddN", "AccumulateNV2", "Add", "AddV2", "Sub", inputs=slice(None))
multilinear("Mul", "MatMul", "BatchMatMul", "BatchMatMulV2", "Einsum")


def unbroadcast(g: Value, x: Value) -> Value:
    """Sums a gradient over the axes along which an input was broadcast."""
    shape = x.shape()
    return g.apply("Sum", shape.apply("BroadcastGradientArgs", g.shape())).apply("Reshape", shape)


def _each(op: Site, *gradients: Value) -> Gradients:
    return [
        unbroadcast(g, x) if i in op.wanted else None for i, (g, x) in enumerate(zip(gradients, op.inputs))
    ]


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Value))
    return condition.apply(
        "SelectV2", *(x if isinstance(x, Value) else condition.body.constant(x, dtype) for x in (a, b))
    )


@gradient("Add", "AddV2")
def add(op: Site, g: Value) -> Gradients:
    return _each(op, g, g)


@gradient("AddN", "AccumulateNV2")
def add_n(op: Site, g: Value) -> Gradients:
    return [g] * len(op.inputs)


@gradient("Sub")
def subtract(op: Site, g: Value) -> Gradients:
    return _each(op, g, -g)


@gradient("Neg")
def negate(op: Site, g: Value) -> Gradients:
    return [-g]


@gradient("Mul")
def multiply(op: Site, g: Value) -> Gradients:
    x, y = op.inputs
    return _each(op, g * y.conj(), g * x.conj())


@gradient("MatMul")
def matmul(op: Site, g: Value) -> Gradients:
    a, b = (x.conj() for x in op.inputs)
    turned_a, turned_b = op.attrs["transpose_a"], op.attrs["transpose_b"]

    def product(x: Value, y: Value, turn_x: bool, turn_y: bool) -> Value:
        return x.apply("MatMul", y, transpose_a=turn_x, transpose_b=turn_y)

    return [
        product(b, g, turned_b, True) if turned_a else product(g, b, False, not turned_b),
        product(g, a, True, turned_a) if turned_b else product(a, g, not turned_a, False),
    ]


@gradient("Maximum", "Minimum")
def extreme(op: Site, g: Value) -> Gradients:
    """Differentiates a maximum or a minimum. The first input wins a tie."""
    x, y = op.inputs
    first = x.apply("GreaterEqual" if op.node.op == "Maximum" else "LessEqual", y)
    return _each(op, where(first, g, 0), where(first, 0, g))


@gradient("ClipByValue")
def clip(op: Site, g: Value) -> Gradients:
    x, low, high = op.inputs
    below, above = x.apply("Less", low), x.apply("Greater", high)
    return _each(op, where(below.apply("LogicalOr", above), 0, g), where(below, g, 0), where(above, g, 0))


@gradient("Abs")
def absolute(op: Site, g: Value) -> Gradients:
    return [g * op.inputs[0].apply("Sign")]


@gradient("ComplexAbs")
def magnitude(op: Site, g: Value) -> Gradients:
    (x,) = op.inputs
    return [(g.cast(x.dtype) * x).apply("DivNoNan", op.output.cast(x.dtype))]


@gradient("Pow")
def power(op: Site, g: Value) -> Gradients:
    """Differentiates a power. Where the base has no logarithm, the exponent's gradient is zero."""
    x, y = (value.conj() for value in op.inputs)
    has_log = x.apply("NotEqual" if x.dtype.kind == "c" else "Greater", 0)
    return _each(op, g * y * x.apply("Pow", y - 1), g * op.output.conj() * where(has_log, x, 1).apply("Log"))


@gradient("DivNoNan")
def divide_no_nan(op: Site, g: Value) -> Gradients:
    x, y = (value.conj() for value in op.inputs)
    return _each(op, g.apply("DivNoNan", y), g * (-x).apply("DivNoNan", y).apply("DivNoNan", y))


@gradient("MulNoNan")
def multiply_no_nan(op: Site, g: Value) -> Gradients:
    x, y = (value.conj() for value in op.inputs)
    return _each(op, g.apply("MulNoNan", y), x.apply("MulNoNan", g))


@gradient("Xlogy", "Xlog1py")
def times_logarithm(op: Site, g: Value) -> Gradients:
    x, y = (value.conj() for value in op.inputs)
    argument = y + 1 if op.node.op == "Xlog1py" else y
    return _each(op, g * x.apply("OnesLike").apply(op.node.op, y), g * x.apply("Xdivy", argument))


@gradient("Xdivy")
def divide_unless_zero(op: Site, g: Value) -> Gradients:
    x, y = (value.conj() for value in op.inputs)
    ones = x.apply("NotEqual", 0).cast(x.dtype)
    return _each(op, g * ones.apply("Xdivy", y), g * x.apply("Xdivy", -y * y))


@gradient("NextAfter")
def next_after(op: Site, g: Value) -> Gradients:
    return [unbroadcast(g, op.inputs[0])]
