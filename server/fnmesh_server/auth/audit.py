"""The audit log: a line for each change and each refusal, with the name of the token."""

import asyncio
import logging
from collections import Counter

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # whatever --log-level says

_MAX_FIELD = 1000
_FOLD_SECONDS = 1

# The lines of the current second, and how often each has come again since it was written.
_repeats: Counter[tuple[str, tuple[tuple[str, str], ...]]] = Counter()


def record(event: str, **fields: str) -> None:
    """Writes a line at once. Its repeats within a second become one more line, which counts them."""
    line = event, tuple(fields.items())
    if line in _repeats:
        _repeats[line] += 1
        return
    if not _repeats:
        asyncio.get_running_loop().call_later(_FOLD_SECONDS, flush)
    _repeats[line] = 0
    _write(*line)


def flush() -> None:
    for line, times in _repeats.items():
        if times:
            _write(*line, times=times)
    _repeats.clear()


def _write(event: str, fields: tuple[tuple[str, str], ...], **more: int) -> None:
    log.info(event, extra={**{name: value[:_MAX_FIELD] for name, value in fields if value}, **more})
