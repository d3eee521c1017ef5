"""Runs the calls that `record.py` wrote on our kernels."""

from pathlib import Path

import numpy as np

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import signatures
from fnmesh_protos import dtypes, tensors
from fnmesh_worker.kernels import load_all
from fnmesh_worker.kernels.registry import BoundKernel
from fnmesh_worker.values import opaque
from fnmesh_worker.values.opaque import MISSING
from tests.kernels.tokenizers import records

load_all()

COMMITTED = Path(__file__).with_name("recorded.jsonl")


def run(op, inputs, **attrs):
    """`inputs` is a flat list. A dtype may be given by its number."""
    signature = signatures.signature(op)
    kinds = {attr.name: attr.type for attr in signature.attr}
    given = {
        name: attr_values.encode(
            dtypes.from_enum(value) if kinds[name] == "type" and isinstance(value, int) else value,
            kinds[name],
        )
        for name, value in attrs.items()
    }
    return BoundKernel(op, signatures.resolve_attrs(signature, given))(np, list(inputs))


def vocabulary_table(words):
    types = {"key_dtype": dtypes.STRING, "value_dtype": np.dtype(np.int64)}
    (table,) = run("HashTableV2", [MISSING], **types)
    ids = np.arange(len(words))
    return run("InitializeTableV2", [table, words, ids], Tkey=dtypes.STRING, Tval=ids.dtype)[0]


class Recording:
    def __init__(self, path=COMMITTED):
        self._shared, self.calls = records.read(path)

    def calls_of(self, op):
        return [call for call in self.calls if call["op"] == op]

    def inputs(self, call):
        return [self._input(value) for value in call["inputs"]]

    def model(self, name):
        return records.unpack(self._shared[name]["packed"])

    def _input(self, value):
        match value:
            case {"model": name}:
                return np.frombuffer(self.model(name), np.uint8)
            case {"config": name}:
                return tensors.strings([self.model(name)], ())
            case {"strings": name}:
                return records.from_json(self._shared[name]["array"])
            case {"table": name}:
                return vocabulary_table(self._input({"strings": name}))
            case {"sentencepiece": name}:
                return _sent(run("SentencepieceOp", [MISSING], model=self.model(name))[0])
            case {"maps": call}:
                return _sent(run(call["op"], self.inputs(call), **call["attrs"])[1])
        return records.from_json(value)

    def outputs(self, call):
        outputs = run(call["op"], self.inputs(call), **call["attrs"])
        return [value for value in outputs if isinstance(value, np.ndarray)]


def _sent(value):
    """Returns an opaque value as another worker would get it."""
    return opaque.from_portable(opaque.to_portable(value))
