"""The placed nodes that do the work of one collective. Its traffic is the edges between their devices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnmesh_graph import limits, ops
from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.collectives.matching import membership, named_input
from fnmesh_protos import tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import exhausted

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def expand(members: Sequence[Node]) -> list[Node]:
    """Expands one collective into ordinary nodes.

    `members` are in rank order. The node that gives a member's result takes that member's name.
    """
    steps = _Steps(members)
    steps.check_keys()
    if members[0].op in ops.REDUCTIONS:
        results = steps.ring_reduce()
    elif members[0].op in ops.GATHERS:
        results = steps.gather()
    else:
        results = steps.tree_broadcast()
    return steps.finish(results)


class _Steps:
    def __init__(self, members: Sequence[Node]) -> None:
        self._members = members
        self._size = len(members)
        self._ranks = range(len(members))
        self._dtype = members[0].dtypes[0]
        self._nodes: list[Node] = []
        if 2 * self._size**2 > limits.MAX_NODES:
            raise exhausted(
                f"a collective of {self._size} members passes the limit of {limits.MAX_NODES} nodes"
            )

    def finish(self, results: Sequence[Ref]) -> list[Node]:
        return self._nodes + [
            Node(
                old.name,
                "Identity",
                (ref,),
                old.dtypes,
                {"T": self._dtype},
                origin=old.origin,
                device=old.device,
            )
            for old, ref in zip(self._members, results)
        ]

    def check_keys(self) -> None:
        """Members with computed keys were matched by order alone, so the keys are compared when they run."""
        for name in membership(self._members[0]).unchecked:
            keys = [
                self._constant(rank, member.attrs[name], _INT32)
                if name in member.attrs
                else named_input(member, name)
                for rank, member in enumerate(self._members)
            ]
            for rank in self._ranks:
                other = self._constant(rank, self._size, _INT32) if name == "group_size" else keys[rank - 1]
                self._agree(rank, f"the {name} of a collective", [keys[rank], other], _INT32)

    def ring_reduce(self) -> list[Ref]:
        """Reduces the members' tensors round a ring.

        Each chunk goes once round the ring to be reduced, and once more to be copied.

        A member sends 2 (n - 1) chunks, each an n-th of the tensor. Every element is computed on one
        member, so all get the same bits.
        """
        size, attrs = self._size, self._members[0].attrs
        inputs = [member.inputs[0] for member in self._members]
        if size == 1:
            return inputs
        shapes = [self._shape(rank, inputs[rank], _INT64) for rank in self._ranks]
        for rank in self._ranks:
            self._agree(rank, "the shape of a tensor to reduce", [shapes[rank], shapes[rank - 1]], _INT64)
        chunks = [
            list(self._add(rank, ops.CHUNKS, [inputs[rank]], (self._dtype,) * size, N=size).outputs)
            for rank in self._ranks
        ]
        for index in self._ranks:
            value = chunks[index][index]
            for step in range(1, size):
                rank = (index + step) % size
                value = self._op(rank, ops.MERGE, [chunks[rank][index], value], merge_op=attrs["merge_op"])
            owner = (index - 1) % size
            if attrs["final_op"] == "Div":
                value = self._op(owner, "Div", [value, self._constant(owner, size, self._dtype)])
            chunks[owner][index] = value
            for step in range(1, size):
                rank = (owner + step) % size
                value = chunks[rank][index] = self._op(rank, "Identity", [value])
        return [self._op(rank, ops.JOIN, [inputs[rank], *chunks[rank]], N=size) for rank in self._ranks]

    def gather(self) -> list[Ref]:
        inputs = [self._op(rank, "Identity", member.inputs[:1]) for rank, member in enumerate(self._members)]
        if self._size == 1:
            return inputs
        return [
            self._op(rank, "ConcatV2", [*inputs, self._constant(rank, 0, _INT32)], N=self._size, Tidx=_INT32)
            for rank in self._ranks
        ]

    def tree_broadcast(self) -> list[Ref]:
        """Broadcasts a tensor down a tree. Each member passes the tensor on to two others at most."""
        senders = (rank for rank in self._ranks if self._members[rank].op in ops.BROADCAST_SENDS)
        root = self._members[0].attrs["root"] if self._members[0].op == ops.BROADCAST else next(senders)
        copies: list[Ref] = []
        for offset in self._ranks:
            source = copies[(offset - 1) // 2] if offset else self._members[root].inputs[0]
            rank = (root + offset) % self._size
            member = self._members[rank]
            copies.append(self._op(rank, "Identity", [source]))
            if member.op == "CollectiveBcastRecv":
                self._op(rank, "EnsureShape", copies[-1:], shape=member.attrs["shape"])
            elif member.op == "CollectiveBcastRecvV2":
                dtype = member.attrs["Tshape"]
                shapes = [self._shape(rank, copies[-1], dtype), named_input(member, "shape")]
                self._agree(rank, "the shape of a broadcast tensor", shapes, dtype)
        return [copies[(rank - root) % self._size] for rank in self._ranks]

    def _shape(self, rank: int, ref: Ref, dtype: DType) -> Ref:
        return self._add(rank, "Shape", [ref], (dtype,), out_type=dtype).outputs[0]

    def _agree(self, rank: int, what: str, refs: Sequence[Ref], dtype: DType) -> None:
        self._add(rank, ops.AGREE, refs, (dtype,), T=dtype, N=len(refs), what=what)

    def _constant(self, rank: int, number: int, dtype: DType) -> Ref:
        member = self._members[rank]
        attrs = {"dtype": dtype, "value": tensors.to_proto(np.array(number, dtype))}
        self._nodes.append(
            Node(self._name(member, "Const"), "Const", (), (dtype,), attrs, device=member.device)
        )
        return self._nodes[-1].outputs[0]

    def _op(self, rank: int, op: str, inputs: Sequence[Ref], **attrs: Any) -> Ref:
        return self._add(rank, op, inputs, (self._dtype,), **attrs).outputs[0]

    def _add(
        self, rank: int, op: str, inputs: Sequence[Ref], dtypes: tuple[DType, ...], **attrs: Any
    ) -> Node:
        member = self._members[rank]
        self._nodes.append(
            Node(
                self._name(member, op),
                op,
                tuple(inputs),
                dtypes,
                {"T": self._dtype, **attrs},
                after=member.after,
                origin=member.origin,
                device=member.device,
            )
        )
        return self._nodes[-1]

    def _name(self, member: Node, op: str) -> str:
        return f"{member.name}:{op.lstrip('_').lower()}_{len(self._nodes)}"
