"""TensorFlow's checkpoints, which it calls tensor bundles: one index file and some data files."""

from fnmesh_storage.bundle.index import Entry
from fnmesh_storage.bundle.reader import BundleReader
from fnmesh_storage.bundle.writer import BundleWriter, write_bundle

__all__ = ["BundleReader", "BundleWriter", "Entry", "write_bundle"]
