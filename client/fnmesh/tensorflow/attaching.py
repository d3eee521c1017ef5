"""Decides whether a new variable attaches to the one that has its name on the mesh, or replaces it.

It attaches, so that processes share a model and a restarted one goes on. It replaces if its scope says so,
or if it has taken another's place in a tracked object, as an optimizer's do after a second `compile`.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fnmesh.handles.variables import Variable
from fnmesh.tensorflow import paths

_NAMES_IN_WARNING = 3


class _Holder(NamedTuple):
    """Weak references to a resource of this process that stands for a variable on a mesh."""

    resource: Callable[[], Any]
    root: Callable[[], Any]  # the tracked object that led to it
    on_mesh: Callable[[], Any]  # its `RemoteResources`


_lock = threading.Lock()
# By the id of the variable on the mesh. An entry stays when its holders have died, to show that it was used.
_holders: dict[int, list[_Holder]] = {}


def note_holder(remote: Variable, found: paths.Found, on_mesh: Any) -> None:
    holder = _Holder(weakref.ref(found.resource), paths.reference(found.root), weakref.ref(on_mesh))
    with _lock:
        alive = [other for other in _holders.get(remote.info.id, ()) if other.resource() is not None]
        _holders[remote.info.id] = [*alive, holder]


def live_holders(remote: Variable) -> Iterator[tuple[Any, Any]]:
    """Yields each resource of this process that stands for the variable, with its `RemoteResources`."""
    for holder in _holders.get(remote.info.id, ()):
        resource, on_mesh = holder.resource(), holder.on_mesh()
        if resource is not None and on_mesh is not None and on_mesh.remote(resource) == remote:
            yield resource, on_mesh


def replaces(found: paths.Found, existing: Variable) -> bool:
    holders = _holders.get(existing.info.id, ())
    return found.attach is False or any(holder.root() is found.root for holder in holders)


def is_unintended(found: paths.Found, existing: Variable) -> bool:
    """Returns whether attaching would share a variable between two models of this process, unasked."""
    return found.attach is None and existing.info.id in _holders


def warn_of_attaching(names: Sequence[str]) -> None:
    listed = ", ".join(map(repr, names[:_NAMES_IN_WARNING]))
    more = f" and {len(names) - _NAMES_IN_WARNING} more" if len(names) > _NAMES_IN_WARNING else ""
    warnings.warn(
        f"this model takes the values of {listed}{more} from another that this process built under the same "
        "names; pass attach=False to mesh.scope to start from its own initial values, "
        "or attach=True to share them",
        stacklevel=2,
    )
