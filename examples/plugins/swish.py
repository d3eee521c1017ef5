"""A new op with no kernel of its own: each Swish node is expanded into two ops that exist."""

from fnmesh_graph import plugins

plugins.declare_op(
    "Swish",
    """input_arg { name: "x" type_attr: "T" }
    output_arg { name: "y" type_attr: "T" }
    attr { name: "T" type: "type" }""",
)


@plugins.expansion("Swish")
def expand(node):
    (x,), dtype = node.inputs, node.attrs["T"]
    gate = plugins.make_node("gate", "Sigmoid", x, T=dtype)
    return [gate, plugins.make_node("product", "Mul", x, *gate.outputs, T=dtype)]
