"""TensorFlow and Keras on a mesh. This is the only part of fnmesh that imports them."""

from fnmesh.tensorflow.exporting import export_checkpoint, export_saved_model
from fnmesh.tensorflow.functions import MeshFunction
from fnmesh.tensorflow.optimizers import LazyAdam, RowwiseAdagrad
from fnmesh.tensorflow.scopes import Scope
from fnmesh.tensorflow.training.sharing import SharedDataset

__all__ = [
    "LazyAdam",
    "MeshFunction",
    "RowwiseAdagrad",
    "Scope",
    "SharedDataset",
    "export_checkpoint",
    "export_saved_model",
]
