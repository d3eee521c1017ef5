import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

from tests.kernels.oracle import against_tensorflow, case, check

DTYPES = {
    "BOOL": [tf.bool],
    "DOUBLE": [tf.float64],
    "FLOAT": [tf.float32, tf.float64],
    **{kind: [tf.int32, tf.int64] for kind in ("INT32", "SINT32", "SFIXED32")},
    **{kind: [tf.int64] for kind in ("INT64", "SINT64", "SFIXED64")},
    **{kind: [tf.uint32, tf.uint64] for kind in ("UINT32", "FIXED32")},
    **{kind: [tf.uint64] for kind in ("UINT64", "FIXED64")},
    **{kind: [tf.string] for kind in ("BYTES", "STRING")},
}
FILES = text_format.Parse(
    """file {
      name: "item.proto" package: "shop"
      enum_type { name: "Size" value { name: "SMALL" number: 3 } value { name: "LARGE" number: -1 } }
      message_type {
        name: "Item"
        field { name: "title" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL default_value: "né" }
        field { name: "price" number: 2 type: TYPE_FLOAT label: LABEL_OPTIONAL default_value: "0.1" }
        field { name: "parts" number: 3 type_name: ".shop.Item" type: TYPE_MESSAGE label: LABEL_REPEATED }
        field { name: "box" number: 4 type_name: ".shop.Item" type: TYPE_MESSAGE label: LABEL_OPTIONAL }
        field { name: "size" number: 5 type_name: ".shop.Size" type: TYPE_ENUM label: LABEL_OPTIONAL }
        field { name: "sizes" number: 6 type_name: ".shop.Size" type: TYPE_ENUM label: LABEL_REPEATED }
        extension_range { start: 100 end: 101 }
      }
      extension { name: "stock" extendee: ".shop.Item" number: 100 type: TYPE_INT32 label: LABEL_OPTIONAL }
    }""",
    FileDescriptorSet(),
)
for number, kind in enumerate(DTYPES, 10):
    field = FILES.file[0].message_type[0].field.add(name=kind, number=number, type=f"TYPE_{kind}", label=3)
    field.options.packed = number % 2 == 0 and DTYPES[kind] != [tf.string]
POOL = DescriptorPool()
POOL.Add(FILES.file[0])
Item = GetMessageClass(POOL.FindMessageTypeByName("shop.Item"))


def item(**fields):
    return Item(**fields).SerializeToString()


def decoding(messages, fields, message_type="shop.Item"):
    return case(
        "DecodeProtoV2",
        messages,
        message_type=message_type,
        field_names=list(fields),
        output_types=list(fields.values()),
        descriptor_source=b"bytes://" + FILES.SerializeToString(),
    )


ALL = {"price": tf.float64, "title": tf.string, "parts": tf.string, "box": tf.string}
ALL |= {"size": tf.int32, "sizes": tf.int32, "shop.stock": tf.int32}
LAMP = item(title="lamp", price=9.5, parts=[{}, {"price": 1}], box={"title": "a"}, size=-1, sizes=[3, -1])
CASES = [
    decoding([LAMP, b"", item(box={"price": 2}, sizes=[-1]), b"\xa0\x06\x07"], ALL),
    decoding([[LAMP + item(title="", box={"price": 2}, parts=[{}])], [b"\x28\x63\x0a\x02\xff\0"]], ALL),
    decoding(LAMP, {"title": tf.string}),
    decoding(LAMP[:-1] + b"\xff", ALL),
    decoding(LAMP, {"colour": tf.string}),
    decoding(LAMP, {"price": tf.int32}),
    decoding(LAMP, {"price": tf.float32}, message_type="Item"),
]
test_matches_tensorflow = against_tensorflow(CASES)


def random_values(rng, kind):
    count, dtype = rng.integers(4), DTYPES[kind][0]
    if dtype == tf.string:
        return [rng.bytes(2) + b"\0" if kind == "BYTES" else "ß" * length for length in range(count)]
    if dtype.is_integer:
        return rng.integers(dtype.min, dtype.max, count, dtype.as_numpy_dtype, endpoint=True).tolist()
    return (rng.normal(size=count) > 0 if dtype == tf.bool else rng.normal(size=count)).tolist()


@pytest.mark.parametrize("seed", range(6))
def test_every_type_of_field_is_read_as_tensorflow_reads_it(seed):
    rng = np.random.default_rng(seed)
    messages = [item(**{kind: random_values(rng, kind) for kind in DTYPES}) for _ in range(4)]
    was_computed, _ = check(decoding(messages, {kind: own[seed % len(own)] for kind, own in DTYPES.items()}))
    assert was_computed
