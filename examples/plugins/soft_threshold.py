"""A new op with a kernel, which runs in NumPy or compiled by XLA like the built-in ones."""

from fnmesh_graph import plugins

plugins.declare_op(
    "SoftThreshold",
    """input_arg { name: "x" type_attr: "T" }
    output_arg { name: "y" type_attr: "T" }
    attr { name: "T" type: "type" }
    attr { name: "threshold" type: "float" default_value { f: 0.5 } }""",
)


@plugins.on_worker
def define_kernels():
    from fnmesh_worker.kernels.checks import require
    from fnmesh_worker.kernels.registry import kernel

    @kernel("SoftThreshold")
    def soft_threshold(xp, x, *, threshold):
        require(threshold >= 0, "the threshold cannot be negative")
        return xp.sign(x) * xp.maximum(xp.abs(x) - threshold, 0)
