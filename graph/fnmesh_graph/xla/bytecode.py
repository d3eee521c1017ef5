"""Lists the operations in MLIR bytecode, the form in which StableHLO is exported, without MLIR itself."""

from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"ML\xefR"
LATEST_VERSION = 6

_STRINGS, _DIALECTS, _ATTRIBUTES, _ATTRIBUTE_SIZES, _CODE, _PROPERTIES = 0, 1, 2, 3, 4, 8
# The bits that say which parts an operation has.
_HAS_ATTRIBUTES, _HAS_RESULTS, _HAS_OPERANDS, _HAS_SUCCESSORS = 1, 2, 4, 8
_HAS_REGIONS, _HAS_USE_ORDERS, _HAS_PROPERTIES = 16, 32, 64
_DEEPEST = 200


class BytecodeError(Exception):
    """The bytes do not follow the format."""


class Operation(NamedTuple):
    name: str  # with its dialect, such as "vhlo.add_v1"
    target: str = ""  # of a custom call


class _Reader:
    def __init__(self, data: memoryview, start: int, stop: int) -> None:
        self._data, self.at, self.stop = data, start, stop

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= self.stop - self.at:
            raise BytecodeError("it ends too soon")
        self.at += count
        return self._data[self.at - count : self.at]

    def part(self, count: int) -> "_Reader":
        self.take(count)
        return _Reader(self._data, self.at - count, self.at)

    def again(self) -> "_Reader":
        return _Reader(self._data, self.at, self.stop)

    def byte(self) -> int:
        return self.take(1)[0]

    def number(self) -> int:
        """Reads an integer, whose first byte has a trailing zero for each byte that follows."""
        first = self.byte()
        if first & 1:
            return first >> 1
        if not first:
            return int.from_bytes(self.take(8), "little")
        more = (first & -first).bit_length() - 1
        return (int.from_bytes(self.take(more), "little") << 8 | first) >> (more + 1)

    def flagged(self) -> tuple[int, int]:
        return divmod(self.number(), 2)

    def numbers(self, count: int) -> list[int]:
        return [self.number() for _ in range(count)]

    def section(self) -> tuple[int, "_Reader"]:
        is_aligned, kind = divmod(self.byte(), 128)
        size = self.number()
        if is_aligned:
            alignment = self.number()
            self.take(-self.at % alignment)
        return kind, self.part(size)


def version(data: bytes) -> int:
    return _Reader(memoryview(data), len(MAGIC), len(data)).number()


def operations(data: bytes) -> set[Operation]:
    """Returns the distinct operations of a module, or raises `BytecodeError`."""
    try:
        module = _Module(data)
        return set(module.block(module.sections[_CODE], 0))
    except (LookupError, ValueError, ZeroDivisionError):
        raise BytecodeError("it refers to a part that it lacks") from None


class _Module:
    def __init__(self, data: bytes) -> None:
        self._version = version(data)
        # The version is followed by the name of the producer, which a zero byte ends.
        reader = _Reader(memoryview(data), data.index(0, len(MAGIC) + 1) + 1, len(data))
        self.sections: dict[int, _Reader] = {}
        while reader.at < reader.stop:
            kind, self.sections[kind] = reader.section()
        table = self.sections[_STRINGS]
        self._strings = [table.take(size) for size in reversed(table.numbers(table.number()))]
        self._names = list(self._operation_names(self.sections[_DIALECTS]))
        self._attributes = list(self._attribute_entries(self.sections[_ATTRIBUTE_SIZES]))
        self._properties: list[_Reader] = []
        if (held := self.sections.get(_PROPERTIES)) and held.at < held.stop:
            self._properties = [held.part(held.number()) for _ in range(held.number())]
        self._targets: dict[tuple[int, int], str] = {}

    def _string(self, index: int) -> str:
        return bytes(self._strings[index][:-1][:200]).decode(errors="replace")

    def _operation_names(self, reader: _Reader) -> Iterator[str]:
        dialects = []
        for _ in range(reader.number()):
            name, has_version = reader.flagged() if self._version >= 1 else (reader.number(), 0)
            dialects.append(self._string(name))
            if has_version:
                reader.section()
        if self._version >= 4:
            reader.number()  # how many names there are in all
        while reader.at < reader.stop:
            dialect = dialects[reader.number()]
            for name in reader.numbers(reader.number()):
                yield f"{dialect}.{self._string(name >> (self._version >= 5))}"

    def _attribute_entries(self, reader: _Reader) -> Iterator[_Reader]:
        reader.numbers(2)  # how many attributes there are, and how many types after them
        while reader.at < reader.stop:
            reader.number()  # the dialect
            for size in reader.numbers(reader.number()):
                yield self.sections[_ATTRIBUTES].part(size >> 1)

    def _text(self, attribute: int) -> str:
        _kind, string = self._attributes[attribute].again().numbers(2)
        return self._string(string)

    def _target(self, dictionary: int, properties: int) -> str:
        if properties >= 0:
            # They are in alphabetical order: api_version, backend_config, call_target_name.
            return self._text(self._properties[properties].again().numbers(3)[-1])
        entries = self._attributes[dictionary].again()
        _kind, count = entries.numbers(2)
        named = {self._text(name): value for name, value in (entries.numbers(2) for _ in range(count))}
        return self._text(named["call_target_name"])

    def block(self, reader: _Reader, depth: int) -> Iterator[Operation]:
        if depth > _DEEPEST:
            raise BytecodeError(f"its regions are nested more than {_DEEPEST} deep")
        count, has_arguments = reader.flagged()
        if has_arguments:
            arguments = reader.number()
            for _ in range(arguments):
                if reader.number() & 1 or self._version < 4:
                    reader.number()  # the location
            if self._version >= 3 and reader.byte():
                _skip_use_orders(reader, arguments)
        for _ in range(count):
            yield from self._operation(reader, depth)

    def _operation(self, reader: _Reader, depth: int) -> Iterator[Operation]:
        name, parts, _location = self._names[reader.number()], reader.byte(), reader.number()
        held = (
            reader.number() if parts & _HAS_ATTRIBUTES else -1,
            reader.number() if parts & _HAS_PROPERTIES else -1,
        )
        results, _, _ = (
            reader.numbers(reader.number()) if parts & part else []
            for part in (_HAS_RESULTS, _HAS_OPERANDS, _HAS_SUCCESSORS)
        )
        if parts & _HAS_USE_ORDERS:
            _skip_use_orders(reader, len(results))
        if name.startswith("vhlo.custom_call_v"):
            if held not in self._targets:
                self._targets[held] = self._target(*held)
            yield Operation(name, self._targets[held])
        else:
            yield Operation(name)
        regions, is_isolated = reader.flagged() if parts & _HAS_REGIONS else (0, 0)
        if is_isolated and self._version >= 2:
            _, reader = reader.section()
        for _ in range(regions):
            if blocks := reader.number():
                reader.number()  # how many values the region has
            for _ in range(blocks):
                yield from self.block(reader, depth + 1)


def _skip_use_orders(reader: _Reader, values: int) -> None:
    for _ in range(reader.number() if values > 1 else 1):
        if values > 1:
            reader.number()
        reader.numbers(reader.flagged()[0])
