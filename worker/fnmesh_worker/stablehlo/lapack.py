"""Checks the shapes in a call of LAPACK, which would otherwise write past a result that is too small."""

from collections.abc import Mapping, Sequence

from fnmesh_graph.xla import modules

# The operands of each routine and then its results, with a letter for each axis after the batch axes.
# "k" is the smaller of "m" and "n". Some routines depend on an attribute, whose value is a letter.
_SIGNATURES = {
    "potrf": ["nn -> nn,"],
    "getrf": ["mn -> mn,k,"],
    "geqrf": ["mn -> mn,k"],
    "orgqr": ["mn,r -> mn"],
    "ungqr": ["mn,r -> mn"],
    "syevd": ["nn -> nn,n,"],
    "heevd": ["nn -> nn,n,"],
    "geev": ["nn -> n,n,nn,nn,", "nn -> n,nn,nn,"],
    "gesdd A": ["mn -> mn,k,mm,nn,"],
    "gesdd S": ["mn -> mn,k,mk,kn,"],
    "gesdd N": ["mn -> mn,k,mm,nn,", "mn -> mn,k,mk,kn,"],
    "trsm L": ["mm,mn -> mn"],
    "trsm R": ["nn,mn -> mn"],
}
_DECIDING_ATTRIBUTES = {"gesdd": "mode", "trsm": "side"}

Shapes = Sequence[Sequence[int]]


def check(routine: str, letters: Mapping[str, str], operands: Shapes, results: Shapes) -> None:
    """`letters` has the attributes of the call."""
    key = routine
    if routine in _DECIDING_ATTRIBUTES:
        key += f" {letters.get(_DECIDING_ATTRIBUTES[routine])}"
    if not any(_fits(signature, operands, results) for signature in _SIGNATURES.get(key, ())):
        raise modules.malformed(f"LAPACK's {routine} cannot make shapes {results} from shapes {operands}")


def _fits(signature: str, operands: Shapes, results: Shapes) -> bool:
    takes, gives = (side.split(",") for side in signature.split(" -> "))
    if (len(takes), len(gives)) != (len(operands), len(results)):
        return False
    batch = list(operands[0][:-2])
    sizes = {
        letter: size
        for axes, shape in zip(takes, operands)
        for letter, size in zip(axes, shape[len(batch) :])
    }
    rows, columns = sizes.get("m", 0), sizes.get("n", 0)
    sizes["k"] = min(rows, columns)
    return ("r" not in sizes or rows >= columns >= sizes["r"]) and all(
        list(shape) == [*batch, *map(sizes.get, axes)]
        for axes, shape in zip([*takes, *gives], [*operands, *results])
    )
