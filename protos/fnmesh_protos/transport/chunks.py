"""Tensors on the gRPC stream: small ones inside their message, and large ones in chunks after it."""

from collections import deque
from collections.abc import Iterator, Sequence

from fnmesh_protos import buffers, dtypes, tensors
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import shared_memory, wire
from fnmesh_protos.transport.rpc import CHUNK_BYTES
from fnmesh_protos.v1.mesh_pb2 import ChunkedTensor, Value

# Above this size, shared memory is quicker than the copies that a message makes.
_SHARED_BYTES = 1 << 17


class Packer:
    """Encodes the tensors of one message, and keeps the bytes that must follow it."""

    def __init__(self, *, listed: bool = False, shares_memory: bool = False) -> None:
        self._listed = listed
        self._room = CHUNK_BYTES
        self._shares_memory = shares_memory
        self.following: list[memoryview] = []
        self.segments: list[shared_memory.Segment] = []

    def value(self, array: Tensor, *, convertible: bool = False) -> Value:
        is_small = array.nbytes <= min(self._room, _SHARED_BYTES) and array.dtype != dtypes.STRING
        raw = None if is_small else wire.tensor_bytes(array)
        size = array.nbytes if raw is None else len(raw)
        segment = shared_memory.POOL.take(size) if self._shares_memory and size > _SHARED_BYTES else None
        if raw is None or (segment is None and size <= self._room):
            self._room -= size
            value = Value(convertible=True) if convertible else Value()
            tensors.fill_proto(value.tensor, array, self._listed)
            return value
        chunked = ChunkedTensor(dtype=dtypes.to_enum(array.dtype), shape=array.shape, size=size)
        if segment is None:
            self.following.append(raw)
        else:
            segment.fill([raw])
            chunked.shared_memory = segment.reference
            self.segments.append(segment)
        return Value(chunked=chunked, convertible=convertible)

    def unshare(self, values: Sequence[Value]) -> bool:
        """Makes the values that are in shared memory follow in chunks. Returns whether there were any."""
        chunked = [value.chunked for value in values if value.HasField("chunked")]
        if not any(tensor.shared_memory for tensor in chunked):
            return False
        segments, others = iter(self.segments), iter(self.following)
        self.following = [
            next(segments).bytes[: tensor.size].data if tensor.shared_memory else next(others)
            for tensor in chunked
        ]
        for tensor in chunked:
            tensor.ClearField("shared_memory")
        return True

    def chunks(self) -> Iterator[bytes]:
        """Another thread may meanwhile replace `following` by copies, and then change the originals."""
        for index, size in enumerate(map(len, self.following)):
            for start in range(0, size, CHUNK_BYTES):
                source = None
                while source is not self.following:
                    chunk = (source := self.following)[index][start : start + CHUNK_BYTES].tobytes()
                yield chunk


class Assembler:
    """Collects the chunks that follow one message."""

    def __init__(self, values: Sequence[Value], *, shares_memory: bool = False) -> None:
        self._chunked = {i: value.chunked for i, value in enumerate(values) if value.HasField("chunked")}
        self._buffers: dict[int, Tensor] = {}
        self.unfilled: deque[memoryview] = deque()
        for i, chunked in self._chunked.items():
            if not chunked.shared_memory:
                self._buffers[i] = buffers.allocate(chunked.size)
                self.unfilled.extend([self._buffers[i].data] if chunked.size else [])
            elif shares_memory:
                self._buffers[i] = shared_memory.attach(chunked.shared_memory, chunked.size)
            else:
                raise invalid("this connection takes no tensors in shared memory; send them in chunks")

    @property
    def complete(self) -> bool:
        return not self.unfilled

    def claim(self, position: int) -> memoryview:
        """Returns the memory of a tensor whose bytes come another way. It counts as filled from now on."""
        buffer = self._buffers[position]
        self.unfilled = deque(view for view in self.unfilled if id(view.obj) != id(buffer))
        return buffer.data

    def add(self, chunk: bytes) -> None:
        if self.complete or len(chunk) > len(self.unfilled[0]):
            raise invalid("a chunk runs past the end of its tensor")
        rest = self.unfilled.popleft()
        rest[: len(chunk)] = chunk
        if len(chunk) < len(rest):
            self.unfilled.appendleft(rest[len(chunk) :])

    def tensors(self) -> dict[int, Tensor]:
        """Returns the chunked tensors, by their positions among the values."""
        return {
            i: wire.tensor_from_bytes(self._buffers[i], dtypes.from_enum(chunked.dtype), tuple(chunked.shape))
            for i, chunked in self._chunked.items()
        }
