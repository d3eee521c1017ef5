"""Files on disks, web servers and object stores, behind the operator's policy."""

from fnmesh_storage.files.access import Access, open_folder
from fnmesh_storage.files.base import File, Output
from fnmesh_storage.files.block_cache import BlockCache
from fnmesh_storage.files.folder import Folder

__all__ = ["Access", "BlockCache", "File", "Folder", "Output", "open_folder"]
