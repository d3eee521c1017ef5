"""Seeded damage to bytes and to protobuf messages."""

from google.protobuf.descriptor import FieldDescriptor as Field

_NUMBERS = (0, 1, -1, 2, 7, 20, 21, 64, 255, 1 << 20, (1 << 31) - 1, -(1 << 31), 1 << 40, (1 << 63) - 1)
_TEXTS = ("", "\0", "a", "b", "^", ":", "a:b:c", "/task:9", "/job:", "é" * 2000, "Const", "While", "_Send")


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([1, 1, 4, 8])
        data[start:end] = rng.choice(
            [
                bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:end]),
                rng.randbytes(end - start),
                b"\xff" * (end - start),
                data[start:end] * 2,
                b"",
            ]
        )
    return bytes(data)


def mutate_fields(rng, message):
    """Returns a copy that still parses, and so gets further than most damaged bytes."""
    copy = type(message).FromString(message.SerializeToString())
    for _ in range(rng.choice([1, 1, 3])):
        part = rng.choice(list(_parts(copy)))
        present = [field for field, _ in part.ListFields()]
        if fields := present if present and rng.random() < 0.7 else list(part.DESCRIPTOR.fields):
            _mutate_field(rng, part, rng.choice(fields))
    return copy


def _parts(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in value.values() if _is_map(field) else value if field.is_repeated else [value]:
                if hasattr(item, "ListFields"):
                    yield from _parts(item)


def _is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _mutate_field(rng, message, field):
    value = getattr(message, field.name)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif _is_map(field):
        if value:
            del value[rng.choice(sorted(value))]
    elif field.is_repeated:
        if value and rng.random() < 0.5:
            del value[rng.randrange(len(value))]
        elif field.message_type is None:
            value.append(_scalar(rng, field))
        else:
            value.append(rng.choice(value)) if value else value.add()
    elif field.message_type is None:
        setattr(message, field.name, _scalar(rng, field))
    else:
        value.SetInParent()


def _scalar(rng, field):
    number = rng.choice(_NUMBERS)
    return {
        Field.CPPTYPE_STRING: rng.choice(_TEXTS)
        if field.type == Field.TYPE_STRING
        else rng.randbytes(number % 9),
        Field.CPPTYPE_BOOL: bool(number % 2),
        Field.CPPTYPE_FLOAT: float(number),
        Field.CPPTYPE_DOUBLE: rng.choice([float(number), float("nan"), float("inf")]),
        Field.CPPTYPE_INT64: number,
        Field.CPPTYPE_UINT64: number % (1 << 64),
        Field.CPPTYPE_UINT32: number % (1 << 32),
        Field.CPPTYPE_ENUM: rng.randrange(-1, 30),
    }.get(field.cpp_type, (number + (1 << 31)) % (1 << 32) - (1 << 31))
