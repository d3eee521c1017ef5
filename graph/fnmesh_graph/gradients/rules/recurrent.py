"""Fused recurrent layers, through their gradient ops, which are not compiled for each length."""

from fnmesh_graph import ops
from fnmesh_graph.gradients.body import Value
from fnmesh_graph.gradients.kernel_op import through_kernel
from fnmesh_graph.gradients.registry import Gradients, Site, filled, gradient


@gradient(*ops.CUDNN_LAYERS)
def cudnn_layers(op: Site, *gradients: Value | None) -> Gradients:
    results, reserves = op.outputs[:3], op.outputs[3:]
    inputs = [*op.inputs, *results, *filled(gradients, results), *reserves]
    # A forward node with dropout is either refused or does not apply it.
    attrs = {**op.attrs, "dropout": 0.0}
    return op.body.emit_all(op.node.op.replace("RNN", "RNNBackprop"), *inputs, **attrs)


@gradient("BlockLSTM", "BlockLSTMV2")
def block_lstm(op: Site, *gradients: Value | None) -> Gradients:
    i, cs, f, o, ci, co, h = gradients
    if any((i, f, o, ci, co)):
        return through_kernel(op, *gradients)
    inputs = [*op.inputs, *op.outputs, *filled([cs, h], [op.outputs[1], op.outputs[6]])]
    return [None, *op.body.emit_all(op.node.op.replace("LSTM", "LSTMGrad"), *inputs, **op.attrs)]
