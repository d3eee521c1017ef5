"""The link's frames, written out by hand."""

import struct

from fnmesh_protos.transport import wire

WHOLE, OPEN, CHUNK, DROP = range(4)


def header(kind, stream=0, message_size=0, layout_size=0, size=0):
    return struct.pack("<BIIIQ", kind, stream, message_size, layout_size, size)


def frame(message, values=()):
    encoded, (layout, parts, size) = message.SerializeToString(), wire.pack(values)
    return b"".join([header(WHOLE, 0, len(encoded), len(layout), size), encoded, layout, *parts])


def chunked_frames(stream, message, values):
    encoded, (layout, parts, size) = message.SerializeToString(), wire.pack(values)
    chunks = [header(CHUNK, stream, size=len(part)) + part for part in parts if len(part)]
    return b"".join([header(OPEN, stream, len(encoded), len(layout), size), encoded, layout, *chunks])
