"""Reads messages in protobuf's text format, from files as people save them."""

import io
from collections.abc import Mapping
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

# The binary format stops at 100 levels, and what is read here travels inside other messages.
_MAX_DEPTH = 90
_MAX_CAUSE_LENGTH = 200


def decode(content: bytes) -> str:
    """Bytes that are not UTF-8 do no harm in a comment, and `parse` refuses them in a value."""
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "surrogateescape").read()


def parse(text: str, message: Message, **options: Any) -> None:
    """Fills the message, or raises a ValueError that gives the place and the cause in a few words."""
    try:
        text_format.Parse(text, message, **options)
        _check_depth(message, _MAX_DEPTH)
    except RecursionError:
        raise ValueError("the messages are nested too deeply") from None
    except text_format.ParseError as error:
        cause = str(error)
        if number := error.GetLine():
            # protobuf quotes the line before the cause, and one line may hold a whole tensor.
            line = text.split("\n", number)[number - 1]
            cause = f"line {number}: " + cause.partition(" : ")[2].removeprefix(f"'{line}': ")
        raise ValueError(cause[:_MAX_CAUSE_LENGTH].encode(errors="replace").decode()) from None


def _check_depth(message: Message, left: int) -> None:
    """Refuses text that nests too deeply. The parser has a limit of its own only from protobuf 7.35."""
    if left <= 0:
        raise RecursionError
    for field, value in message.ListFields():
        if isinstance(value, Message):
            _check_depth(value, left - 1)
        elif isinstance(value, Mapping):
            for item in value.values():
                if isinstance(item, Message):
                    _check_depth(item, left - 2)  # an entry is a message too
        elif field.message_type:
            for item in value:
                _check_depth(item, left - 1)
