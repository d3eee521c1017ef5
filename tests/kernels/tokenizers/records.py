"""The file format for calls of ops and tensorflow-text's answers: a line of JSON for each.

Both environments import this, so it needs only NumPy.
"""

import base64
import json
import lzma
import zlib

import numpy as np


def to_json(value):
    """Takes an array, a list of them, or a dict that describes a resource."""
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return value
    items = value.ravel().tolist()
    if value.dtype == object:
        items = [item.decode(errors="surrogateescape") for item in items]
    return {"dtype": value.dtype.name, "shape": value.shape, "items": items}


def from_json(value):
    if isinstance(value, list):
        return [from_json(item) for item in value]
    items = value["items"]
    if value["dtype"] == "object":
        items = [item.encode(errors="surrogateescape") for item in items]
    return np.array(items, value["dtype"]).reshape(value["shape"])


def digest(array):
    """Stands for an output in the file that is committed, which keeps that small."""
    return f"{array.dtype}{list(array.shape)} {zlib.crc32(json.dumps(to_json(array)).encode()):08x}"


def pack(data):
    return base64.b64encode(lzma.compress(data, preset=9 if len(data) < 1 << 19 else 0)).decode()


def unpack(text):
    return lzma.decompress(base64.b64decode(text))


def write(path, records):
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))


def read(path):
    """Returns the shared inputs by name, and the calls."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    shared = {record["name"]: record for record in records if "name" in record}
    return shared, [record for record in records if "op" in record]
