"""The requests of the simulation, and a model that runs them one at a time."""

import functools
import itertools
from dataclasses import dataclass, replace

import numpy as np

from fnmesh_graph.library import Entry
from fnmesh_protos.v1.mesh_pb2 import NewVariable
from fnmesh_server.planning import sources
from fnmesh_server.state.changes import SetFunction
from fnmesh_server.state.resources import Reference, ResourceKey, Scope
from fnmesh_server.transactions import operations
from tests.transactions.fakes import library_of, next_value

NAMESPACE = "default"
SCOPE = Scope(NAMESPACE)
WORKERS = [f"/job:worker/replica:0/task:{task}" for task in range(3)]
NAMES = "abcde"
LOST = "lost"


@functools.cache
def definition(writes, names):
    return library_of(writes, names).function[-1]


# For each function: which of its variables it writes, and the names of those that it opens itself.
FUNCTIONS = [
    *((writes, ()) for count in (1, 2) for writes in itertools.product([False, True], repeat=count)),
    ((True, False, True), ()),
    ((True,), ("a",)),
    ((False, True), ("b",)),
    ((True, False), ("c", "a")),
]
COUNTED = definition(*FUNCTIONS[0]).signature.name  # the function whose registrations the jobs count up


def registrations():
    functions = [definition(*function) for function in FUNCTIONS]
    return [SetFunction(NAMESPACE, function.signature.name, Entry(function)) for function in functions]


@dataclass(frozen=True)
class Intent:
    """What a client wants done, under an id that is also the tag of its writes."""

    id: int
    kind: str
    names: tuple[str, ...] = ()
    function: tuple = ()
    worker: str = ""

    @classmethod
    def random(cls, rng, id, model):
        kinds = {
            "call": 12,
            "read": 2,
            "assign": 1,
            "create": 1,
            "delete": 0.3,
            "move": 1,
            "job": 1,
            "reserve": 0.5,
        }
        kind, name = rng.choices(list(kinds), kinds.values())[0], rng.choice(NAMES)
        if name not in model.values or model.values[name] is LOST:  # or most calls would be refused
            kind = "delete" if name in model.values else "create"
        if kind != "call":
            return cls(id, kind, () if kind == "job" else (name,), worker=rng.choice(WORKERS))
        writes, opened = function = rng.choice(FUNCTIONS)
        passed = rng.sample([name for name in NAMES if name not in opened], len(writes) - len(opened))
        return cls(id, kind, (*passed, *opened), function)

    @property
    def writes(self):
        """For each of its variables, whether it needs it alone."""
        return dict(zip(self.names, self.function[0] if self.function else [self.kind != "read"]))

    @property
    def has_effect(self):
        return self.kind == "job" or (self.kind not in ("move", "reserve") and any(self.writes.values()))

    def conflicts_with(self, other):
        return any(name in other.writes and (own or other.writes[name]) for name, own in self.writes.items())

    def operation(self, catalog):
        references, tag = [Reference(ResourceKey(SCOPE, name)) for name in self.names], np.array(self.id)
        match self.kind:
            case "call":
                name, library = (
                    definition(*self.function).signature.name,
                    catalog.namespace(NAMESPACE).library,
                )
                passed = references[: len(references) - len(self.function[1])]
                return operations.CallFunction(sources.function(library, name, {}), [tag, *passed], SCOPE)
            case "create":
                return operations.CreateVariable(*references, [tag], NewVariable(device=self.worker))
            case "assign":
                return operations.AssignVariable(*references, [tag])
            case "delete":
                return operations.DeleteVariable(*references)
            case "job":
                return operations.Job(self)
            case "reserve":
                return operations.Reserve({references[0].key: True})
        resource = catalog.get(references[0].key)
        if self.kind == "move" and resource is not None and resource.worker != self.worker:
            return operations.MoveResource(resource, self.worker)
        return (
            operations.Reserve({references[0].key: True})
            if self.kind == "move"
            else operations.ReadVariable(*references)
        )


def one_more_registration(catalog):
    entry = catalog.namespace(NAMESPACE).library.entry(COUNTED)
    return SetFunction(NAMESPACE, COUNTED, replace(entry, count=entry.count + 1))


class Model:
    def __init__(self):
        self.values = {}
        self.registrations = 1
        self.results = {}  # what each intent that has committed must be answered

    def commit(self, intent):
        assert not (intent.has_effect and intent.id in self.results), "a request took effect twice"
        assert not self.refusals(intent), "a request that should be refused has committed"
        self.results[intent.id] = [
            self.values[name] for name in intent.names if intent.kind in ("call", "read")
        ]
        self.registrations += intent.kind == "job"
        for name in (name for name, writes in intent.writes.items() if writes):
            if intent.kind == "delete":
                del self.values[name]
            elif intent.kind != "move":
                self.values[name] = (
                    next_value(self.values[name], intent.id) if intent.kind == "call" else intent.id
                )

    def refusals(self, intent):
        """Returns the codes with which it is right to refuse a request, given the variables alone."""
        if intent.kind == "create":
            return {"ALREADY_EXISTS"} if intent.names[0] in self.values else set()
        codes = {"NOT_FOUND", "FAILED_PRECONDITION"} if set(intent.names) - self.values.keys() else set()
        is_lost = intent.kind != "delete" and any(self.values.get(name) is LOST for name in intent.names)
        return codes | ({"DATA_LOSS"} if is_lost else set())
