"""The journal, which keeps a mesh's state in a folder or in PostgreSQL. `docs/state.md` is the manual.

`database`, `lease` and `postgres` need psycopg, so they are imported only when a URL asks for them.
"""

from fnmesh_storage.journal.base import (
    FORMAT_VERSION,
    Append,
    Change,
    Delete,
    Journal,
    Put,
    SupersededError,
    UnreachableError,
)
from fnmesh_storage.journal.folder import FolderJournal

__all__ = [
    "FORMAT_VERSION",
    "Append",
    "Change",
    "Delete",
    "FolderJournal",
    "Journal",
    "Put",
    "SupersededError",
    "UnreachableError",
]
