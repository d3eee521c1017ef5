"""Runs a `tf.function` on a mesh. This is the only part of fnmesh that imports TensorFlow."""

from fnmesh.tensorflow.functions import MeshFunction

__all__ = ["MeshFunction"]
