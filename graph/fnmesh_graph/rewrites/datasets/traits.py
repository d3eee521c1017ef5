"""What is known of a dataset before it runs. It decides how later steps may go through the dataset."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fnmesh_graph import ops, signatures
from fnmesh_graph.gradients.body import Value
from fnmesh_graph.graph import Node
from fnmesh_graph.rewrites.datasets.scope import Scope
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, unimplemented
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE

# The length of a dataset that never ends.
ENDLESS = 2**63 - 1

SHUFFLE = "ShuffleDatasetV3"
_ADVANCING = frozenset({"IteratorGetNext", "IteratorGetNextSync", "IteratorGetNextAsOptional"})
# Their signatures call them stateful, but they change no resource of the user's.
_WITHOUT_EFFECT = (
    signatures.RESOURCE_READERS | ops.DATASET_OPS | ops.TABLE_HANDLES | ops.PLAIN_HANDLES | {"Assert"}
)


@dataclass(eq=False)
class SeededShuffle:
    """A shuffle whose order follows from its seeds and from the number of passes that began before."""

    scope: Scope
    was_used: bool = False
    was_used_unevenly: bool = False


@dataclass(frozen=True)
class Traits:
    types: Sequence[DType] = ()
    # Whether computing an element writes a resource or draws random numbers.
    has_effects: bool = False
    # Whether it uses a resource, in a call that writes any.
    uses_changing_state: bool = False
    may_be_endless: bool = False
    shuffles: tuple[SeededShuffle, ...] = ()
    # Whether a pass over it may begin more or fewer than one pass over those shuffles.
    is_uneven: bool = False

    @property
    def is_unsteady(self) -> bool:
        """Whether computing an element earlier or again might give another result."""
        return self.has_effects or self.uses_changing_state


def _effects(used_ops: Collection[str]) -> list[str]:
    return [op for op in used_ops if op not in _WITHOUT_EFFECT and signatures.signature(op).is_stateful]


def writes(used_ops: Collection[str]) -> bool:
    inputs = (arg for op in _effects(used_ops) for arg in signatures.signature(op).input_arg)
    return any(arg.type == DT_RESOURCE for arg in inputs)


def known_integer(value: Value) -> int | None:
    known = value.known()
    return int(known.item()) if known is not None and known.size == 1 else None


def infer(
    node: Node,
    scope: Scope,
    inputs: Sequence[Any],
    sources: Sequence[Traits],
    function_ops: set[str],
    call_writes: bool,
) -> Traits:
    """Returns the traits of the dataset that a node makes of `sources`, which include those it captures."""
    changes_state = writes(function_ops) or bool(function_ops & _ADVANCING)
    found = Traits(
        node.attrs.get("output_types") or node.attrs["Toutput_types"],
        has_effects=any(x.has_effects for x in sources)
        or changes_state
        or SHUFFLE in function_ops
        or bool(_effects(function_ops)),
        uses_changing_state=any(x.uses_changing_state for x in sources)
        or changes_state
        or (call_writes and bool(function_ops & signatures.RESOURCE_READERS)),
        may_be_endless=_may_be_endless(node.op, inputs, [x.may_be_endless for x in sources], function_ops),
    )
    shuffles = tuple(shuffle for x in sources for shuffle in x.shuffles)
    is_uneven = any(x.is_uneven for x in sources)
    if len(set(shuffles)) < len(shuffles) or (is_uneven and node.op == "RepeatDataset"):
        raise unknown_order()
    is_uneven = bool(shuffles) and (is_uneven or _is_uneven(node.op, inputs))
    if node.op == SHUFFLE and node.attrs["reshuffle_each_iteration"]:
        is_seeded = any(known_integer(seed) != 0 for seed in inputs[2:4])
        shuffles += (SeededShuffle(scope),) * is_seeded
    return replace(found, shuffles=shuffles, is_uneven=is_uneven)


def _may_be_endless(op: str, inputs: Sequence[Any], sources: Sequence[bool], function_ops: set[str]) -> bool:
    match op:
        case "RangeDataset":
            return (stop := known_integer(inputs[1])) is not None and abs(stop) >= ENDLESS
        case "RepeatDataset":
            return any(sources) or (count := known_integer(inputs[1])) is None or count < 0
        case "TakeDataset":
            return any(sources) and ((count := known_integer(inputs[1])) is None or count < 0)
        case "ZipDataset":
            return all(sources)
    return any(sources) or "RepeatDataset" in function_ops


def _is_uneven(op: str, inputs: Sequence[Any]) -> bool:
    """TensorFlow does not begin a pass over an input of which it needs nothing."""
    if op in ("TakeDataset", "SkipDataset"):
        return (count := known_integer(inputs[1])) is None or count < (op == "TakeDataset")
    return op in ("RepeatDataset", "ConcatenateDataset", SHUFFLE)


def note_pass(scope: Scope, traits: Traits) -> None:
    """Refuses a pass over a seeded shuffle unless the number of passes before it is sure to be TensorFlow's.

    After an uneven dataset, that number depends on how TensorFlow fuses steps and how far it reads ahead.
    """
    for shuffle in traits.shuffles:
        shuffle.was_used_unevenly |= traits.is_uneven
        if shuffle.was_used_unevenly and (shuffle.was_used or scope is not shuffle.scope):
            raise unknown_order()
        shuffle.was_used = True


def unknown_order() -> Error:
    return unimplemented(
        "a shuffle with a seed would not give TensorFlow's order, because it is used twice in one pipeline, "
        "in a dataset's function, or again after repeat, concatenate or another shuffle; call shuffle anew "
        "for each use, pass reshuffle_each_iteration=False, or leave out the seed"
    )
