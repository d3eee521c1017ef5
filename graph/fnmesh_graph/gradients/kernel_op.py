"""The op that has JAX differentiate another op's kernel, which is the rule of every op without its own."""

from fnmesh_graph import signatures
from fnmesh_graph.attrs import Callee
from fnmesh_graph.gradients.body import Value
from fnmesh_graph.gradients.registry import Gradients, Site
from fnmesh_graph.gradients.writing import encoded_attrs
from fnmesh_protos.dtypes import RESOURCE, VARIANT
from fnmesh_protos.errors import Error, unimplemented

# Takes the inputs of the op `f` and then the gradients of its `outputs`, and gives those of the inputs `wrt`.
# `f` may be this op again. A tangent is the transpose of a gradient, so forward mode needs no second op.
KERNEL_VJP = "_KernelVjp"
signatures.declare(
    KERNEL_VJP,
    'input_arg { name: "inputs" type_list_attr: "Tin" }'
    ' output_arg { name: "gradients" type_list_attr: "Tout" }'
    ' attr { name: "Tin" type: "list(type)" } attr { name: "Tout" type: "list(type)" }'
    ' attr { name: "f" type: "func" } attr { name: "wrt" type: "list(int)" }'
    ' attr { name: "outputs" type: "list(int)" }',
)


def no_gradient(op: str) -> Error:
    return unimplemented(
        f"{op} has no gradient; put StopGradient before it, call it through a function that has a "
        "GradientDef, or add a rule in a plugin"
    )


def through_kernel(op: Site, *gradients: Value | None) -> Gradients:
    is_opaque = any(value.dtype in (RESOURCE, VARIANT) for value in (*op.inputs, *op.outputs))
    if is_opaque or signatures.signature(op.node.op).is_stateful:
        raise no_gradient(op.node.op)
    given = {i: gradient for i, gradient in enumerate(gradients) if gradient}
    found = op.body.emit_all(
        KERNEL_VJP,
        [*op.inputs, *given.values()],
        Tout=tuple(op.inputs[i].dtype for i in op.wanted),
        f=Callee(op.node.op, encoded_attrs(op.node)),
        wrt=tuple(op.wanted),
        outputs=tuple(given),
    )
    by_input = dict(zip(op.wanted, found))
    return [by_input.get(i) for i in range(len(op.inputs))]
