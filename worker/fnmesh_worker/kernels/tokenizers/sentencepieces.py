"""The SentencePiece ops that take their model as a resource. The `sentencepiece` library does their work."""

import contextlib
import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.attrs import as_bytes
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import exhausted, invalid
from fnmesh_protos.tensors import Tensor, describe_shape, strings
from fnmesh_worker import inline_budget
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.registry import Function, State, host_kernel
from fnmesh_worker.kernels.text import string_arrays
from fnmesh_worker.kernels.tokenizers import batches, sentencepiece_checks
from fnmesh_worker.kernels.tokenizers.batches import INT64
from fnmesh_worker.kernels.tokenizers.flat_models import CACHED_MODELS
from fnmesh_worker.memory import budget
from fnmesh_worker.values.opaque import Opaque

# What a model takes once it is loaded, for each of its bytes.
_GROWTH = 32
# The library holds Python's lock while it works on one string, so a long one would stall the whole worker.
_LONGEST_TEXT = 1 << 20
# Likewise for the bytes of a string times the number of its segmentations that are wanted.
_LARGEST_SEARCH = 1 << 17
_MOST_SEGMENTATIONS = 1024


def _kernel(op: str, **options: Any) -> Callable[[Function], Function]:
    """Declares a kernel if the library is installed. An op without one is refused at registration."""
    return host_kernel(op, **options) if importlib.util.find_spec("sentencepiece") else lambda same: same


class _Model(Opaque, kind="sentencepiece model"):
    def __init__(self, serialized: bytes) -> None:
        import sentencepiece

        budget.reserve(_GROWTH * len(serialized))
        self._serialized = serialized
        self.processor = sentencepiece.SentencePieceProcessor(num_threads=1)
        try:
            self.processor.LoadFromSerializedProto(sentencepiece_checks.checked(serialized))
        except (RuntimeError, OSError, ValueError) as error:
            raise sentencepiece_checks.malformed(str(error)) from None

    def require_short(self, text: bytes, limit: int) -> None:
        """Refuses a text that has more bytes than the limit, before or after it is normalized."""
        may_pass = len(text) * sentencepiece_checks.LONGEST_PIECE > limit
        if may_pass and (len(text) > limit or len(self.processor.Normalize(text)) > limit):
            raise exhausted(
                f"{string_arrays.show(text)} has more than {limit} bytes, which is SentencePiece's "
                "limit with this nbest_size; split the text into shorter strings"
            )

    def decode(self, tokens: list[Any]) -> bytes:
        if len(tokens) > _LONGEST_TEXT:
            raise exhausted(f"a row has more than {_LONGEST_TEXT} tokens; detokenize it in parts")
        # tensorflow-text drops every space before the first word, and the library drops only one.
        return self._decode(list(itertools.dropwhile(lambda token: not self._decode([token]), tokens)))

    def _decode(self, tokens: list[Any]) -> bytes:
        if not tokens:
            return b""
        if isinstance(tokens[0], bytes):
            return bytes(self.processor._DecodePieces(tokens))  # the public method takes no bytes
        return bytes(self.processor.Decode(tokens, out_type=bytes))

    def ends(self, add_bos: Tensor, add_eos: Tensor) -> tuple[list[int], list[int]]:
        """Returns the ids that go before and after each text."""

        def end(is_added: Tensor, name: str, number: int) -> list[int]:
            if not string_arrays.scalar(is_added, name):
                return []
            require(number >= 0, f"{name} is set, but the SentencePiece model has no such piece; unset it")
            return [number]

        return end(add_bos, "add_bos", self.processor.bos_id()), end(
            add_eos, "add_eos", self.processor.eos_id()
        )

    def parts(self) -> tuple[Any, ...]:
        return (strings([self._serialized]),)

    @classmethod
    def from_parts(cls, *parts: Any) -> "_Model":
        return _loaded(parts[0].item().decode(errors="surrogateescape"))


@functools.lru_cache(maxsize=CACHED_MODELS)
def _loaded(attribute: str) -> _Model:
    inline_budget.require()
    return _Model(as_bytes(attribute))


@contextlib.contextmanager
def _reported(what: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, ValueError) as error:
        raise invalid(f"{what}: {error}; {cure}") from None


def _model(state: Any) -> _Model:
    if not isinstance(state, _Model):
        raise invalid("the resource is not a SentencePiece model; pass the handle that SentencepieceOp made")
    return state


# A model never changes, so there is nothing to share by name.
@_kernel(ops.SENTENCEPIECE_HANDLE, ignores=("container", "shared_name", "use_node_name_sharing"))
def open_model(state: State, *, model: str) -> _Model:
    return _loaded(model)


def _for_each_text(option: Tensor, count: int, name: str) -> list[Any]:
    if option.shape not in ((), (count,)):
        raise invalid(f"{name} has the shape {describe_shape(option.shape)}; it must be [] or [{count}]")
    return list(option.tolist()) if option.ndim else [option.item()] * count


def _segmentations(
    model: _Model, x: Tensor, nbest_size: Tensor, alpha: Tensor, return_nbest: bool, kind: Any
) -> Iterator[Any]:
    """Yields the library's `kind` of result for each text: one segmentation, or the best few."""
    if return_nbest and not 1 <= string_arrays.scalar(nbest_size, "nbest_size") <= _MOST_SEGMENTATIONS:
        raise invalid(f"nbest_size is {nbest_size}; with return_nbest it must be 1 to {_MOST_SEGMENTATIONS}")
    require(all(map(math.isfinite, alpha.flat)), "alpha is not finite; give a number such as 0.1")
    sizes, alphas = _for_each_text(nbest_size, x.size, "nbest_size"), _for_each_text(alpha, x.size, "alpha")
    texts = batches.texts(x, batches.TOKEN_BYTES * (int(nbest_size) if return_nbest else 1))
    with _reported("SentencePiece cannot tokenize the text", "check nbest_size and the model"):
        for text, size, smoothing in zip(texts, sizes, alphas):
            is_plain = size in (0, 1)
            model.require_short(text, _LONGEST_TEXT if is_plain else _LARGEST_SEARCH // max(size, 2))
            if return_nbest:
                yield model.processor.NBestEncode(text, out_type=kind, nbest_size=size)
            else:
                sampling = {"enable_sampling": not is_plain, "nbest_size": size, "alpha": smoothing}
                yield model.processor.Encode(text, out_type=kind, **sampling)


def _as_output(model: _Model, ids: list[int], dtype: DType) -> list[Any]:
    return [model.processor.IdToPiece(number).encode() for number in ids] if dtype == STRING else ids


@_kernel("SentencepieceTokenizeOp")
def tokenize(
    state: State,
    x: Tensor,
    nbest_size: Tensor,
    alpha: Tensor,
    add_bos: Tensor,
    add_eos: Tensor,
    reverse: Tensor,
    *,
    out_type: DType,
    return_nbest: bool,
) -> tuple[Tensor, Tensor]:
    model, step = _model(state), _step(reverse)
    before, after = (_as_output(model, ids, out_type) for ids in model.ends(add_bos, add_eos))
    # Asked for strings, the library gives pieces of the type of its input, which is bytes.
    found = _segmentations(model, x, nbest_size, alpha, return_nbest, str if out_type == STRING else int)
    segmentations = itertools.chain.from_iterable(found) if return_nbest else found
    rows = [[*before, *tokens, *after][::step] for tokens in segmentations]
    return string_arrays.flatten(rows, out_type), batches.row_splits(rows)


@_kernel("SentencepieceTokenizeWithOffsetsOp")
def tokenize_with_offsets(
    state: State,
    x: Tensor,
    nbest_size: Tensor,
    alpha: Tensor,
    add_bos: Tensor,
    add_eos: Tensor,
    reverse: Tensor,
    *,
    out_type: DType,
    return_nbest: bool,
) -> tuple[Tensor, ...]:
    from sentencepiece.sentencepiece_pb2 import NBestSentencePieceText, SentencePieceText

    model, step = _model(state), _step(reverse)
    # tensorflow-text puts the piece for the end at offset 0 too.
    before, after = (
        [(token, 0, 0) for token in _as_output(model, ids, out_type)] for ids in model.ends(add_bos, add_eos)
    )

    def token(piece: Any) -> tuple[Any, int, int]:
        return _text(piece.piece) if out_type == STRING else piece.id, piece.begin, piece.end

    rows = []
    for data in _segmentations(model, x, nbest_size, alpha, return_nbest, "serialized_proto"):
        found = (
            NBestSentencePieceText.FromString(data).nbests
            if return_nbest
            else [SentencePieceText.FromString(data)]
        )
        rows += [[*before, *map(token, each.pieces), *after][::step] for each in found]
    splits, tokens, starts, ends = batches.gather(rows, (out_type, INT64, INT64))
    return tokens, splits, starts, ends


def _text(field: str | bytes) -> bytes:
    """Protobuf gives a string field as bytes only if it is not UTF-8."""
    return field.encode() if isinstance(field, str) else field


def _step(reverse: Tensor) -> int:
    return -1 if string_arrays.scalar(reverse, "reverse") else 1


@_kernel("SentencepieceDetokenizeOp")
def detokenize(
    state: State, tokens: Tensor, splits: Tensor, add_bos: Tensor, add_eos: Tensor, reverse: Tensor
) -> Tensor:
    model, step = _model(state), _step(reverse)
    model.ends(add_bos, add_eos)  # these pieces have no text, but the model must have them
    if tokens.dtype != STRING:
        _require_ids(model, tokens)
    budget.reserve(tokens.size * sentencepiece_checks.LONGEST_PIECE)
    rows = batches.rows(tokens, splits, "input_splits")
    with _reported("SentencePiece cannot detokenize the pieces", "check the model"):
        return strings([model.decode(row[::step]) for row in rows])


def _require_ids(model: _Model, ids: Tensor) -> None:
    require_in_range(ids, len(model.processor), "ids")


@_kernel("SentencepieceVocabSizeOp")
def vocabulary_size(state: State) -> int:
    return len(_model(state).processor)


@_kernel("SentencepieceIdToStringOp")
def id_to_string(state: State, ids: Tensor) -> Tensor:
    model = _model(state)
    _require_ids(model, ids)
    distinct, places = np.unique(ids, return_inverse=True)
    return strings(_as_output(model, distinct.tolist(), STRING))[places.ravel()].reshape(ids.shape)


@_kernel("SentencepieceStringToIdOp")
def string_to_id(state: State, pieces: Tensor) -> Tensor:
    return np.array(list(map(_model(state).processor.PieceToId, pieces.flat)), np.int32).reshape(pieces.shape)
