"""Spares a model of sequences the work for the tokens that no result depends on, such as padding.

`demand` finds the tensors of which only some tokens are needed, `attention` proves that a mask hides keys,
and `rewriting` has the dense layers compute only the needed tokens.
"""

from fnmesh_worker.onnx.unpadding.dataflow import Dataflow
from fnmesh_worker.onnx.unpadding.rewriting import skip_unneeded_tokens

__all__ = ["Dataflow", "skip_unneeded_tokens"]
