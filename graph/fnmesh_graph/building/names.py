"""Names for nodes, arguments and functions."""

import base64
import hashlib
import re
from collections.abc import Iterable

from fnmesh_protos.tf.graph_pb2 import FunctionDef


class UniqueNames:
    """Hands out each name once. A clash gets `_0`, then `_1`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._next_suffix = dict.fromkeys(taken, 0)

    def __contains__(self, name: str) -> bool:
        return name in self._next_suffix

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._next_suffix:
            name = f"{wanted}_{self._next_suffix[wanted]}"
            self._next_suffix[wanted] += 1
        self._next_suffix[name] = 0
        return name


def argument_name(node: str) -> str:
    """Returns a node's name in the form that a signature allows."""
    plain = re.sub(rb"[^a-z0-9]", b"_", node.encode().lower()).decode()
    return plain.lstrip("_0123456789") or "unknown"


def hash_suffix(definition: FunctionDef) -> str:
    """Returns `_` and 11 characters that depend on the definition, but not on the order of its nodes."""
    ordered = FunctionDef()
    ordered.CopyFrom(definition)
    ordered.node_def.sort(key=lambda node: node.name)
    digest = hashlib.blake2b(ordered.SerializeToString(deterministic=True), digest_size=8).digest()
    return "_" + base64.b64encode(digest, altchars=b"aA").decode().rstrip("=")
