"""Regular expressions. RE2 has TensorFlow's syntax, and no pattern can make it backtrack."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import re2

from fnmesh_graph.attrs import as_bytes
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import string_arrays

# The offsets of a match, and then those of each group. They are -1 for what did not match.
Spans: TypeAlias = list[tuple[int, int]]
# It takes a text, and the offsets between which to look.
Matcher: TypeAlias = Callable[[bytes | memoryview, int, int], Spans]

# In a rewrite: a group's number, an escaped backslash, plain text, or a backslash that escapes nothing.
_REWRITE_TOKEN = re.compile(rb"\\(\d)|\\(\\)|([^\\]+)|\\")
# A pattern for one ASCII character out of a set, or for a run of them. Any other escape may reach past ASCII.
_ASCII_SET = re.compile(
    rb"(?:\\[dsw]|\[(?!\^)(?:\[:[a-z]+:\]|\\[dnrstw]|\\[!-/:-@\[-`{-~]|(?!\[:)[ -\[^-~])++\])(\+?)"
)
_UTF8_CHARACTER = re.compile(
    rb"(?s)(?!\xe0[\x80-\x9f]|\xf0[\x80-\x8f]|\xf4[\x90-\xbf])"  # neither too long a form, nor out of range
    rb"(?:[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3})|."
)


@functools.lru_cache(maxsize=128)
def compiled(pattern: bytes) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0]
        reason = reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        raise invalid(
            f"the pattern {string_arrays.show(pattern)} is not valid RE2 syntax: {reason}"
        ) from None


def matcher(regex: Any, *, whole: bool = False) -> Matcher:
    """Returns a function that finds the first match, or else one of the `whole` text.

    The library's public methods wrap this one in Python, which takes twice as long as a short search.
    """
    return functools.partial(
        regex._regexp.Match, re2._Anchor.ANCHOR_BOTH if whole else re2._Anchor.UNANCHORED
    )


@host_kernel("RegexFullMatch")
def full_match(x: Tensor, pattern: Tensor) -> Tensor:
    return _full_match(x, string_arrays.scalar(pattern, "pattern"))


@host_kernel("StaticRegexFullMatch")
def static_full_match(x: Tensor, *, pattern: str) -> Tensor:
    return _full_match(x, as_bytes(pattern))


@host_kernel("RegexReplace")
def replace(x: Tensor, pattern: Tensor, rewrite: Tensor, *, replace_global: bool) -> Tensor:
    return _replace(
        x, string_arrays.scalar(pattern, "pattern"), string_arrays.scalar(rewrite, "rewrite"), replace_global
    )


@host_kernel("StaticRegexReplace")
def static_replace(x: Tensor, *, pattern: str, rewrite: str, replace_global: bool) -> Tensor:
    return _replace(x, as_bytes(pattern), as_bytes(rewrite), replace_global)


def _full_match(x: Tensor, pattern: bytes) -> Tensor:
    match = matcher(compiled(pattern), whole=True)
    found = [match(item, 0, len(item))[0][0] >= 0 for item in x.ravel().tolist()]
    return np.array(found, bool).reshape(x.shape)


def _replace(x: Tensor, pattern: bytes, rewrite: bytes, everywhere: bool) -> Tensor:
    regex = compiled(pattern)
    # Python's own engine replaces many times as fast. With so short a rewrite, no string can grow.
    if everywhere and len(rewrite) <= 1 and rewrite != b"\\" and (simple := _as_ascii_set(pattern)):
        return string_arrays.each(functools.partial(simple.sub, rewrite), x)
    tokens = _REWRITE_TOKEN.findall(rewrite)
    template = [int(group) if group else backslash or plain for group, backslash, plain in tokens]
    # RE2 takes a bad rewrite in silence: it changes nothing, or writes as far as the stray backslash.
    if any(isinstance(part, int) and part > regex.groups for part in template):
        return x
    if b"" in template:
        if not everywhere:
            return x
        template = template[: template.index(b"")]
    search, results, written = matcher(regex), [], 0
    for item in x.ravel().tolist():
        pieces: list[bytes] = []
        copied = 0
        for spans in _matches(search, item, everywhere):
            new = b"".join(
                [item[slice(*spans[part])] if isinstance(part, int) else part for part in template]
            )
            string_arrays.require_room(len(new), "the replacements", written)
            written += len(new)
            start, end = spans[0]
            pieces += (item[copied:start], new)
            copied = end
        results.append(b"".join([*pieces, item[copied:]]) if pieces else item)
    return strings(results, x.shape)


@functools.lru_cache(maxsize=128)
def _as_ascii_set(pattern: bytes) -> re.Pattern[bytes] | None:
    """Returns Python's form of a pattern such as `[[:punct:]]` or `\\s+`. RE2 says what is in the set."""
    if not (match := _ASCII_SET.fullmatch(pattern)):
        return None
    members = bytes(byte for byte in range(0x80) if compiled(pattern).fullmatch(bytes([byte])))
    return re.compile(b"[%s]%s" % (re.escape(members), match[1])) if members else None


def _matches(search: Matcher, item: bytes, everywhere: bool) -> Iterator[Spans]:
    """Yields the matches of a pattern.

    Unlike Python's search, RE2's passes over an empty match where the last match ended.
    """
    position, last_end = 0, -1
    while (end := (spans := search(item, position, len(item)))[0][1]) >= 0:
        if end != last_end:
            yield spans
            position = last_end = end
            if not everywhere:
                return
        elif character := _UTF8_CHARACTER.match(item, position):
            position = character.end()
        else:
            return
