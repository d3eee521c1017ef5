"""Cuts GraphDefs into functions, and brings TensorFlow 1's constructs into their modern forms.

`conversion.py` lists the passes in their order.
"""

from fnmesh_graph.graph_defs.importer import Importer, RestoreStep, sinks, to_library
from fnmesh_graph.graph_defs.restores import SavedTensor

__all__ = ["Importer", "RestoreStep", "SavedTensor", "sinks", "to_library"]
