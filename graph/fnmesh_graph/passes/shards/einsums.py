"""Runs an Einsum on the shards of its operands."""

import string
from collections.abc import Sequence
from dataclasses import replace

from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.shards.splits import ShardLayout, Split, assembled
from fnmesh_graph.passes.shards.splitter import Splitter
from fnmesh_protos.errors import invalid

_ELLIPSIS = "..."
_SPELL_OUT = "give each axis a letter"


def contract(splitter: Splitter, node: Node) -> None:
    """Gives each shard its range of the label that stands for the rows, and adds up or joins the results."""
    splits = [splitter.splits.get(ref) for ref in node.inputs]
    terms, output = _terms(node.attrs["equation"], splits)
    sharded = [(term, split) for term, split in zip(terms, splits) if split is not None]
    label, layout = sharded[0][0][0], sharded[0][1].layout
    if label == "." or any(
        term[0] != label or split.layout.bounds != layout.bounds for term, split in sharded
    ):
        raise assembled("Einsum whose operands do not give the rows one letter, or are sharded differently,")
    if any(term.count(label) > 1 for term in (*terms, output)):
        raise assembled("Einsum over a diagonal")
    # A result that has every axis of its sharded operands is as large as they are.
    may_join = any(set(term) - {*output, "."} for term, _ in sharded) or all(
        own.may_join for _, own in sharded
    )
    stays_sharded = label in output and _ELLIPSIS not in output and (output[0] == label or not may_join)
    if label in output and not (stays_sharded or may_join):
        raise assembled("Einsum with an ellipsis that sums over none of its axes", _SPELL_OUT)
    made = label + output.replace(label, "") if stays_sharded else output
    columns = [
        _parts(splitter, node, ref, term, label, layout) if split is None else split.refs
        for ref, term, split in zip(node.inputs, terms, splits)
    ]
    inner = replace(node, attrs={**node.attrs, "equation": f"{','.join(terms)}->{made}"})
    parts = tuple(Ref(copy.name) for copy in splitter.on_shards(inner, layout, columns))
    if label not in output:
        splitter.add(replace(node, op="AddN", inputs=parts, attrs={"N": len(parts), "T": node.dtypes[0]}))
    elif not stays_sharded:
        splitter.add(splitter.joined(node, parts, _axis(output, label)))
    elif len(set(made)) < len(made):
        raise assembled("Einsum over a diagonal")
    else:
        result = Split(layout.with_rank(len(made)), parts, is_computed=True, may_join=may_join)
        splitter.keep(node, result.transposed([*map(made.index, output)]))


def _terms(equation: str, splits: Sequence[Split | None]) -> tuple[list[str], str]:
    """Returns the subscripts of the operands as their edges hold them, and those of the result."""
    left, arrow, output = equation.partition("->")
    terms = left.split(",")
    if not arrow or len(terms) != len(splits):
        raise invalid(f"{equation!r} must have '->', after a term for each input")
    # How many axes each ellipsis covers. Only the rank of a sharded operand is known.
    covered = {
        at: None if split is None else split.rank - len(term) + len(_ELLIPSIS)
        for at, (term, split) in enumerate(zip(terms, splits))
        if _ELLIPSIS in term
    }
    count, *others = set(covered.values()) or {0}
    if count is not None and count >= 0 and not others and (_ELLIPSIS in output or not count):
        letters = "".join(letter for letter in string.ascii_letters if letter not in equation)[:count]
        *terms, output = (term.replace(_ELLIPSIS, letters) for term in (*terms, output))
    for at, split in enumerate(splits):
        if split is None:
            continue
        if covered.get(at) == 0:
            terms[at] = terms[at].replace(_ELLIPSIS, "")
        if _ELLIPSIS not in terms[at] and len(terms[at]) != split.rank:
            raise invalid(f"the subscripts {terms[at]!r} do not fit an operand of rank {split.rank}")
        if split.order and _ELLIPSIS in terms[at]:
            raise assembled("Einsum with an ellipsis after a Transpose", _SPELL_OUT)
        if split.order:
            terms[at] = "".join(letter for _, letter in sorted(zip(split.order, terms[at])))
    return terms, output


def _axis(term: str, label: str) -> int:
    """Returns a label's axis, which is counted from the end if it follows an ellipsis."""
    at = term.index(label)
    return at - len(term) if _ELLIPSIS in term[:at] else at


def _parts(
    splitter: Splitter, node: Node, ref: Ref, term: str, label: str, layout: ShardLayout
) -> Sequence[Ref]:
    """Returns what each shard needs of an operand that is not sharded."""
    if label not in term:
        return [ref] * len(layout.homes)
    if term[0] == label and _ELLIPSIS not in term:
        return splitter.parts(node, ref, layout.with_rank(len(term)), broadcasts=False)
    return splitter.divide(node, ref, layout, _axis(term, label))
