"""Splits text at whitespace, at changes of script, at matches of a pattern, or where labels say."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import re2

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import characters, regexes, string_arrays, unicode
from fnmesh_worker.kernels.tokenizers import batches

Token: TypeAlias = tuple[bytes, int, int]

_CODE_POINTS = 0x110000
_WHITESPACE = np.array(sorted(characters.WHITESPACE))
# Anything that might be an assertion about the text before it.
_LOOKS_BACK = re.compile(rb"(?<!\[)\^|\\\[\^|\\[AbB]")
# As many bytes as the first one announces, whatever they are.
_BY_FIRST_BYTE = re.compile(rb"[\x00-\xbf]|[\xc0-\xdf].?|[\xe0-\xef].{0,2}|[\xf0-\xff].{0,3}", re.DOTALL)


@functools.lru_cache(maxsize=4)
def whitespace_splitter(bitmap: bytes) -> Callable[[bytes], list[Token]]:
    """Returns a function that splits at the code points whose bits are set."""
    bits = np.unpackbits(np.frombuffer(bitmap[: _CODE_POINTS // 8], np.uint8), bitorder="little")
    spaces = {chr(point).encode(errors="surrogatepass") for point in np.flatnonzero(bits).tolist()}

    def split(text: bytes) -> list[Token]:
        tokens, start, end = [], 0, 0
        for character in characters.CHARACTER.findall(text):
            end += len(character)
            if character in spaces:
                if start < end - len(character):
                    # tensorflow-text leaves all but the last byte of a wide space in the token before it.
                    tokens.append((text[start : end - 1], start, end - 1))
                start = end
        return [*tokens, (text[start:], start, end)] if start < end else tokens

    return split


@host_kernel("TFText>WhitespaceTokenizeWithOffsetsV2")
def split_at_whitespace(x: Tensor, config: Tensor) -> tuple[Tensor, ...]:
    split = whitespace_splitter(string_arrays.scalar(config, "input_config"))
    splits, tokens, starts, ends = batches.gather(map(split, batches.texts(x)), batches.WITH_OFFSETS)
    return tokens, splits, starts, ends


@host_kernel("WhitespaceTokenizeWithOffsets")
def split_code_points_at_whitespace(points: Tensor, splits: Tensor) -> tuple[Tensor, ...]:
    is_space = np.isin(points.ravel(), _WHITESPACE)
    return _runs(points.ravel(), splits, is_space, ~is_space)


@host_kernel("UnicodeScriptTokenizeWithOffsets")
def split_by_script(points: Tensor, splits: Tensor, *, keep_whitespace: bool) -> tuple[Tensor, ...]:
    points = points.ravel()
    is_space, scripts = np.isin(points, _WHITESPACE), unicode.script(points)
    if keep_whitespace:
        return _runs(points, splits, 2 * scripts + is_space, np.ones(len(points), bool))
    return _runs(points, splits, scripts, ~is_space)


def _runs(points: Tensor, splits: Tensor, kinds: Tensor, is_kept: Tensor) -> tuple[Tensor, ...]:
    """Makes a token of the kept code points in each run of one kind.

    It returns those code points, their splits into tokens, the tokens' offsets, and their splits into rows.
    """
    lengths = string_arrays.row_lengths(splits, len(points), "input_splits")
    rows = np.repeat(np.arange(len(lengths)), lengths)
    begins_run = np.zeros(len(points), bool)
    begins_run[1:] = (kinds[1:] != kinds[:-1]) | (rows[1:] != rows[:-1])
    kept = np.flatnonzero(is_kept)
    inner = np.append(np.flatnonzero(np.diff(np.cumsum(begins_run)[kept], prepend=-1)), len(kept))
    firsts, lasts = kept[inner[:-1]], kept[inner[1:] - 1]
    row_starts = splits[rows[firsts]]
    return points[kept], inner, firsts - row_starts, lasts + 1 - row_starts, np.searchsorted(firsts, splits)


@host_kernel("RegexSplitWithOffsets")
def split_at_pattern(x: Tensor, delimiter: Tensor, kept_delimiter: Tensor) -> tuple[Tensor, ...]:
    search, group = _delimiter_search(string_arrays.scalar(delimiter, "delim_regex_pattern"))
    kept = string_arrays.scalar(kept_delimiter, "keep_delim_regex_pattern")
    match_kept = regexes.matcher(_without_groups(kept) or regexes.compiled(kept), whole=True)
    is_kept = functools.cache(lambda text: bool(kept) and match_kept(text, 0, len(text))[0][0] >= 0)

    def split(text: bytes) -> list[Token]:
        text = text.partition(b"\0")[0]  # tensorflow-text reads no further
        tokens, done = [], 0
        while (consumed := (spans := search(text, done, len(text)))[0][1]) >= 0:
            start, end = spans[group]
            if start < 0 or consumed == done:
                raise invalid(
                    f"the pattern {string_arrays.show(delimiter.item())} finds an empty delimiter in "
                    f"{string_arrays.show(text)}; make it match at least one character"
                )
            if start > done:
                tokens.append((text[done:start], done, start))
            if is_kept(found := text[start:end]):
                tokens.append((found, start, end))
            done = consumed
        return [*tokens, (text[done:], done, len(text))] if done < len(text) else tokens

    splits, tokens, starts, ends = batches.gather(
        map(functools.cache(split), batches.texts(x)), batches.WITH_OFFSETS
    )
    return tokens, starts, ends, splits


@functools.lru_cache(maxsize=128)
def _without_groups(pattern: bytes) -> Any:
    """Compiles a pattern so that it captures nothing, which is faster. It returns None if that fails."""
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        return re2.compile(pattern, options)
    except re2.error:
        return None


@functools.lru_cache(maxsize=128)
def _delimiter_search(pattern: bytes) -> tuple[regexes.Matcher, int]:
    """Returns a search for a pattern, and the number of the span that stands for the pattern's first group.

    The search takes the offset at which it begins for the start of the text.
    """
    regex, group = regexes.compiled(pattern), 1
    if not regex.groups:
        return lambda text, start, end: [(-1, -1)], 0
    if pattern[:1] + pattern[-1:] == b"()" and (inside := _without_groups(pattern[1:-1])):
        regex, group = inside, 0
    search = regexes.matcher(regex)

    def in_rest(text: bytes | memoryview, start: int, end: int) -> regexes.Spans:
        spans = search(memoryview(text)[start:], 0, end - start)
        return [(first + start, last + start) if first >= 0 else (first, last) for first, last in spans]

    return in_rest if _LOOKS_BACK.search(pattern) else search, group


@host_kernel("SplitMergeTokenizeWithOffsets")
def split_by_labels(
    x: Tensor, labels: Tensor, splits: Tensor, *, force_split_at_break_character: bool
) -> tuple[Tensor, ...]:
    return _split_where(x, batches.rows(labels == 0, splits, "row_splits"), force_split_at_break_character)


@host_kernel("TokenizerFromLogits")
def split_by_logits(x: Tensor, logits: Tensor, force_split: Tensor) -> tuple[Tensor, ...]:
    if logits.ndim != 3 or logits.shape[2] != 2:
        raise invalid(f"logits has the shape {describe_shape(logits.shape)}; it must be [texts, length, 2]")
    begins = (logits[..., 0] > logits[..., 1]).tolist()
    return _split_where(x, begins, string_arrays.scalar(force_split, "force_split_at_break_character"))


def _split_where(x: Tensor, rows: Sequence[Sequence[bool]], splits_at_spaces: bool) -> tuple[Tensor, ...]:
    """`rows` say of each character of each text whether it begins a token."""
    require(
        len(rows) == x.size, f"there are {x.size} texts and {len(rows)} rows of labels; give one for each"
    )

    def split(text: bytes, begins: Sequence[bool]) -> list[Token]:
        found = list(_BY_FIRST_BYTE.finditer(text))
        if len(found) > len(begins):
            raise invalid(
                f"{string_arrays.show(text)} has only {len(begins)} labels; give one for each character"
            )
        groups: list[list[re.Match[bytes]]] = []
        for match, is_first in zip(found, begins):
            if match[0] in characters.ENCODED_WHITESPACE:
                continue
            if is_first or not groups or (splits_at_spaces and groups[-1][-1].end() < match.start()):
                groups.append([])
            groups[-1].append(match)
        return [(b"".join(each[0] for each in group), group[0].start(), group[-1].end()) for group in groups]

    splits, tokens, starts, ends = batches.gather(map(split, batches.texts(x), rows), batches.WITH_OFFSETS)
    return tokens, splits, starts, ends
