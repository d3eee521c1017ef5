"""Names variables and tables by the attributes that lead to them.

Keras's own names hold counters, so they depend on what else a process has built. TensorFlow's checkpoint
paths are the shortest ones, so they change when an optimizer comes to refer to a weight.
"""

import gc
import types
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

import keras
import tensorflow as tf

from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals
from fnmesh.tensorflow.private_api.keras_internals import unwrap
from fnmesh.tensorflow.traces.replicas import Strategy

TABLES = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable)
_OWNERS = (
    tensorflow_internals.Trackable,
    keras.Metric,
    keras.Loss,
    keras.random.SeedGenerator,
)
_CONTAINERS = (Mapping, list, tuple)
_SETTINGS = frozenset({type(None), bool, int, float, str, set, types.FunctionType, types.MethodType})


@dataclass(frozen=True)
class Found:
    path: str
    resource: Any  # a tf.Variable or a table
    root: Any  # the object that leads to it
    primary: Any = None  # for an optimizer's slot, the variable that it serves
    optimizer: tuple[str, Any] | None = None  # the path of the optimizer that owns it, and that optimizer
    attach: bool | None = None  # whether it takes the value that the mesh has under its name; None if unsaid


def reference(item: Any) -> Callable[[], Any]:
    """Returns a weak reference, or for a list or a dict, which cannot have one, a strong one."""
    try:
        return weakref.ref(item)
    except TypeError:
        return lambda: item


def walk(roots: Mapping[str, Any], prefix: str = "") -> dict[int, Found]:
    """Returns every resource that the roots lead to, by its id."""
    found: dict[int, Found] = {}
    seen: dict[int, Any] = {}
    optimizers: list[tuple[str, Any, Any]] = []

    def visit(path: str, item: Any, root: Any, optimizer: tuple[str, Any] | None = None) -> None:
        item = unwrap(item)
        if id(item) in seen:
            return
        seen[id(item)] = item
        if isinstance(item, (tf.Variable, *TABLES)):
            found[id(item)] = Found(path, item, root, optimizer=optimizer)
        elif isinstance(item, keras.Optimizer):
            optimizers.append((path, item, root))
        else:
            for name, child in _children(item):
                visit(f"{path}/{name}", child, root, optimizer)

    for name, root in roots.items():
        visit(name, root, root)
    # Last, because a slot is named after its variable. A wrapper adds its inner optimizer to the list.
    for path, optimizer, root in optimizers:
        owner = path, optimizer
        for name, slot, primary in _slots(optimizer):
            if id(primary) in found:
                seen[id(slot)] = slot
                found[id(slot)] = Found(
                    f"{path}/{found[id(primary)].path}/{name}", slot, root, primary, owner
                )
        for name, child in _children(optimizer, skip=keras_internals.OPTIMIZED_VARIABLES):
            visit(f"{path}/{name}", child, root, owner)
    return {key: replace(item, path=prefix + item.path) for key, item in found.items()}


def may_lead_to(roots: Iterable[Any], resource: Any) -> bool:
    """Returns False only if `walk` would not find a resource. It needs no names, and so is much quicker."""
    pending, seen = list(roots), {}
    while pending:
        if (item := unwrap(pending.pop())) is resource:
            return True
        if id(item) not in seen and not isinstance(item, tf.Variable):
            seen[id(item)] = item
            if isinstance(item, list | tuple | Mapping):
                pending += filter(_may_lead_on, item.values() if isinstance(item, Mapping) else item)
            elif isinstance(item, _OWNERS):
                pending += filter(_may_lead_on, vars(item).values())
    return False


def instances(root: Any, kind: type) -> list[Any]:
    """Returns every layer or model of a kind that an object is or leads to."""
    seen, pending = {id(root): root}, [root]
    while pending:
        for _, child in _children(pending.pop()):
            if id(child) not in seen:
                seen[id(child)] = child
                pending.append(child)
    return [item for item in seen.values() if isinstance(item, kind)]


def to_shard(table: Any) -> list[Any]:
    """Returns the variable that `Scope.shard` was given, or the matrices of the layer.

    The second factor of an embedding's LoRA has no row for each id, and every shard needs all of it.
    """
    embeddings = instances(table, keras.layers.Embedding)
    factors = {id(unwrap(layer.lora_embeddings_b)) for layer in embeddings if layer.lora_enabled}
    return [
        found.resource
        for key, found in walk({"": table}).items()
        if isinstance(found.resource, tf.Variable)
        and key not in factors
        and (not found.path or found.resource.shape.rank > 1)
    ]


class TrackedObjects:
    """The objects that a scope tracks. It lasts while the Scope or any object does, and keeps none alive."""

    def __init__(self, scope: object, prefix: str, attach: bool | None, strategy: Strategy) -> None:
        self.strategy = strategy
        self._scope = weakref.ref(scope)
        self._prefix = prefix
        self._attach = attach
        self._roots: dict[str, Callable[[], Any]] = {}
        self._first_optimizers: dict[str, weakref.ref[Any]] = {}  # by path

    def add(self, keyword: str, item: Any) -> None:
        self._roots[keyword] = reference(item)
        self.walk()  # notes the optimizers that it has now

    def is_alive(self) -> bool:
        return self._scope() is not None or any(root() is not None for root in self._roots.values())

    def may_lead_to(self, resource: Any) -> bool:
        return may_lead_to((root() for root in self._roots.values()), resource)

    def walk(self) -> dict[int, Found]:
        found = walk({keyword: root() for keyword, root in self._roots.items()}, self._prefix)
        return {key: replace(item, attach=self._attaches(item)) for key, item in found.items()}

    def _attaches(self, found: Found) -> bool | None:
        """An optimizer that takes another's place starts afresh, even if the first was never used."""
        if found.optimizer is not None:
            path, optimizer = found.optimizer
            if self._first_optimizers.setdefault(path, weakref.ref(optimizer))() is not optimizer:
                return False
        return self._attach


def all_primaries() -> dict[int, Any]:
    """Returns the variable of each slot in the process, by the slot's id.

    A trace does not show its optimizers.
    """
    optimizers = (item for item in gc.get_objects() if issubclass(type(item), keras.Optimizer))
    built = [optimizer for optimizer in optimizers if getattr(optimizer, "built", False)]
    return {id(slot): primary for optimizer in built for _, slot, primary in _slots(optimizer)}


def slot_name(variable: Any, kind: str) -> str:
    """Returns what Keras calls an optimizer's slot for a variable. Nothing else ties the two together."""
    name = variable.path if hasattr(variable, "path") else variable.name.replace(":", "_")
    return f"{name.replace('/', '_')}_{kind}"


def _children(item: Any, skip: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(item, Mapping):
        pairs = sorted(((str(key), value) for key, value in item.items()), key=lambda pair: pair[0])
    elif isinstance(item, list | tuple):
        pairs = [(str(index), value) for index, value in enumerate(item)]
    elif isinstance(item, _OWNERS) and not hasattr(item, "get_concrete_function"):
        pairs = _attributes(item, skip)
    else:
        return
    for name, child in pairs:
        if _may_lead_on(child):
            yield quote(name, safe=""), child


def _may_lead_on(item: Any) -> bool:
    """Most attributes of a layer are settings or empty containers."""
    kind = type(item)
    if kind in _SETTINGS:
        return False
    return bool(item) if kind in (list, tuple, dict) else isinstance(item, _OWNERS + _CONTAINERS)


def _attributes(item: Any, skip: str) -> list[tuple[str, Any]]:
    own = vars(item)
    # Keras's lists of all that an object owns come last, and so name only what no attribute does.
    names = sorted(
        (name for name in own if name != skip and not name.startswith(tensorflow_internals.TRACKING_PREFIX)),
        key=lambda name: (name in keras_internals.INVENTORIES, name.startswith("_"), name),
    )
    pairs = [(name if name[1:] in own else name.removeprefix("_"), own[name]) for name in names]
    is_graph = isinstance(item, keras.Model) and isinstance(item, keras.Sequential | keras.Function)
    return [("layers", item.layers), *pairs] if is_graph else pairs


def _slots(optimizer: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields the kind of each slot, the slot, and its variable."""
    variables, slots = keras_internals.variables_and_slots(optimizer)
    by_prefix = defaultdict(list)
    for variable in variables:
        if not getattr(variable, "overwrite_with_gradient", False):
            by_prefix[slot_name(variable, "")].append(variable)
    namesakes: Counter[str] = Counter()  # variables of one name get their slots in order
    for slot in slots:
        prefixes = (slot.name[:end] for end in range(len(slot.name), 0, -1))
        prefix = next((prefix for prefix in prefixes if prefix in by_prefix), None)
        if prefix is not None and namesakes[slot.name] < len(by_prefix[prefix]):
            primary = by_prefix[prefix][namesakes[slot.name]]
            namesakes[slot.name] += 1
            yield slot.name.removeprefix(prefix), unwrap(slot), unwrap(primary)
