"""The function library, with TensorFlow's rules for adding and removing."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from fnmesh_graph import asset_ops, definitions, limits, ops, plugins, signatures, support  # noqa: F401 (declares an op)
from fnmesh_graph.attrs import Attrs
from fnmesh_graph.definitions import Lookup
from fnmesh_graph.graph import Origin
from fnmesh_protos.errors import Error, invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, FunctionDefLibrary, GraphDebugInfo

_LOOKS_LIKE_AN_OP = re.compile(r"[A-Z][A-Za-z0-9>_]*")
_MOST_LISTED = 20

# The ops that have kernels, each with the attributes that must keep their defaults. It is empty before any
# worker has joined, when nobody knows them. Planning then checks again.
Kernels: TypeAlias = Mapping[str, Collection[str]]


class Mentions(NamedTuple):
    """The names that a function's nodes mention. None stands for one that a call's attribute gives."""

    callees: set[str]
    resources: set[str | None]


@dataclass(frozen=True, eq=False)
class Entry:
    """A registered function."""

    definition: FunctionDef
    count: int = 1  # how many removals it takes
    gradient: str = ""
    debug_info: GraphDebugInfo = field(default_factory=GraphDebugInfo)
    identity: object = field(default_factory=object)  # the same until the function is removed

    @functools.cached_property
    def mentions(self) -> Mentions:
        found = Mentions(set(), set())
        for node in self.definition.node_def:
            if node.op not in ops.PLAIN_HANDLES and node.op not in ops.TABLE_HANDLES:
                found.callees.update(definitions.callees(node))
            elif any(value.placeholder for value in node.attr.values()):
                found.resources.add(None)
            else:
                attrs: dict[str, Any] = {
                    key: node.attr.get(key, AttrValue()).s.decode(errors="replace")
                    for key in ("container", "shared_name")
                }
                attrs["use_node_name_sharing"] = node.attr.get("use_node_name_sharing", AttrValue()).b
                name = shared_name(node.op, attrs, Origin(self.definition.signature.name, node.name))
                found.resources.update(() if name is None else [name])
        return found


@dataclass
class Library:
    """Functions by name. A change is first worked out, so that it can be stored before it is applied."""

    entries: dict[str, Entry] = field(default_factory=dict)
    version: int = 0  # counts the changes

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise definitions.missing_function(name)
        return self.entries[name]

    def find(self, name: str) -> FunctionDef:
        return self.entry(name).definition

    def named_resources(self, name: str) -> set[str | None]:
        """Returns the names of the variables and tables that a function or its callees may open."""
        pending, seen, found = [name], {name}, set[str | None]()
        while pending:
            if (entry := self.entries.get(pending.pop())) is not None:
                found |= entry.mentions.resources
                pending += entry.mentions.callees - seen
                seen |= entry.mentions.callees
        return found

    def adding(
        self,
        library: FunctionDefLibrary,
        kernels: Kernels,
        debug_info: Mapping[str, GraphDebugInfo] | None = None,
    ) -> dict[str, Entry]:
        """Returns the entries that adding a whole library changes. Any conflict refuses all of it."""
        changed: dict[str, Entry] = {}
        new = []
        for definition in library.function:
            name = definition.signature.name
            check_name("function", name)
            if signatures.is_op(name):
                raise invalid(f"{name!r} is the name of an op; give the function another")
            if (known := changed.get(name) or self.entries.get(name)) is None:
                # A copy, since a part of a message keeps the memory of the whole alive.
                changed[name] = Entry(
                    FunctionDef.FromString(definition.SerializeToString()),
                    debug_info=(debug_info or {}).get(name, GraphDebugInfo()),
                )
                new.append(changed[name].definition)
            elif not equivalent(known.definition, definition):
                raise invalid(
                    f"another function is already named {name!r}; remove that one, or rename this one"
                )
            elif name not in changed:
                changed[name] = replace(known, count=known.count + 1)
        for link in library.gradient:
            if (known := changed.get(link.function_name) or self.entries.get(link.function_name)) is None:
                raise definitions.missing_function(link.function_name)
            if known.gradient not in ("", link.gradient_func):
                raise invalid(f"{link.function_name!r} already has the gradient {known.gradient!r}")
            changed[link.function_name] = replace(known, gradient=link.gradient_func)
        check_definitions(
            new, lambda name: changed[name].definition if name in changed else self.find(name), kernels
        )
        return changed

    def removing(self, name: str) -> dict[str, Entry]:
        if name not in self.entries:
            raise invalid(f"no function is named {name!r}, so it cannot be removed")
        return {name: replace(self.entries[name], count=self.entries[name].count - 1)}

    def apply(self, changed: Mapping[str, Entry]) -> None:
        self.version += 1
        for name, entry in changed.items():
            if entry.count:
                self.entries[name] = entry
            else:
                del self.entries[name]


def shared_name(op: str, attrs: Attrs, origin: Origin) -> str | None:
    """Returns the name of the variable or table that a node opens, or None if each call makes its own."""
    name, container = attrs.get("shared_name", ops.ANONYMOUS), attrs.get("container", "")
    if name == ops.ANONYMOUS or op == ops.SENTENCEPIECE_HANDLE:
        return None
    if not name and op != ops.VARIABLE_HANDLE:
        # A table without a name belongs to its node.
        name = origin.node if attrs.get("use_node_name_sharing") else "/".join(origin)
    return f"{container}/{name}" if container else str(name)


def check_name(kind: str, name: str) -> None:
    if not 0 < len(name) <= limits.MAX_NAME_LENGTH:
        raise invalid(f"a {kind}'s name must have 1 to {limits.MAX_NAME_LENGTH} characters, not {len(name)}")
    for character in "" if name.isprintable() else name:
        point = ord(character)
        if unicodedata.category(character) == "Cc" or 0xFDD0 <= point <= 0xFDEF or point & 0xFFFE == 0xFFFE:
            raise invalid(
                f"the {kind} name {name!r} holds U+{point:04X}; use no control character or noncharacter"
            )


def check_definitions(functions: Iterable[FunctionDef], lookup: Lookup, kernels: Kernels) -> None:
    """Refuses a function that is malformed, or that has a node that can never run."""
    for definition in check_ops(functions, lookup, kernels):
        definitions.read(definition, {}, lookup)


def check_ops(functions: Iterable[FunctionDef], lookup: Lookup, kernels: Kernels) -> list[FunctionDef]:
    """Names all that can never run in one error, or returns the functions that can be read already."""

    def can_run(op: str) -> bool:
        if signatures.is_op(op):
            return op in ops.LOWERED or op in plugins.EXPANSIONS or op in kernels or not kernels
        return _exists(op, lookup)

    unsupported: dict[str, str] = {}
    refused: dict[str, Error] = {}  # the first node with each message
    complete = []
    for definition in functions:
        is_generic = bool(definition.signature.attr)
        lacking = {op for op in {node.op for node in definition.node_def} if not can_run(op)}
        # This checks the edges too, as far as that can be done for a function that cannot be read yet.
        live = definitions.live_nodes(definition) if lacking or is_generic else []
        blocked = [node for node in live if node.op in lacking]
        for node in blocked:
            # A callee may be registered after its caller, but a name like an op's is taken for one.
            if signatures.is_op(node.op) or _LOOKS_LIKE_AN_OP.fullmatch(node.op):
                unsupported.setdefault(node.op, f"{node.name} in {definition.signature.name}")
        for error in support.refusals(definition, kernels):
            refused.setdefault(error.message, error)
        if not blocked and not is_generic:
            complete.append(definition)
    if errors := [*([no_kernels(unsupported)] if unsupported else []), *refused.values()]:
        first, *others = errors
        for other in others[:_MOST_LISTED]:
            first.message += f"\nAlso, at node {other.node} in {other.function}: {other.message}"
        raise first
    return complete


def no_kernels(places: Mapping[str, str]) -> Error:
    listed = ", ".join(f"{op} (node {place})" for op, place in sorted(places.items()))
    cures = [
        *sorted(filter(None, set(map(support.installation, places)))),
        "`fnmesh ops` lists the supported ops",
    ]
    return unimplemented(f"no kernel for {listed}; {'; '.join(cures)}")


def _exists(name: str, lookup: Lookup) -> bool:
    try:
        lookup(name)
    except Error:
        return False
    return True


def equivalent(a: FunctionDef, b: FunctionDef) -> bool:
    """Returns whether TensorFlow takes two functions for equal.

    It ignores node order, `arg_attr`, and node attributes that start with `_`.
    """
    return a == b or _essence(a) == _essence(b)


def _essence(definition: FunctionDef) -> tuple[Any, ...]:
    def attrs(values: Mapping[str, AttrValue], ignored: tuple[str, ...]) -> dict[str, bytes]:
        return {
            name: value.SerializeToString(deterministic=True)
            for name, value in values.items()
            if not name.startswith(ignored)
        }

    nodes = {
        node.name: (
            node.op,
            node.device,
            [text for text in node.input if text[:1] != "^"],
            {text for text in node.input if text[:1] == "^"},
            attrs(node.attr, ("_",)),
        )
        for node in definition.node_def
    }
    own = attrs(definition.attr, ("_construction_context",))
    return definition.signature, nodes, own, dict(definition.ret), dict(definition.control_ret)
