"""Loads a forest from the contents of its files.

The files have no checksums, and the library can hang on damaged ones. So a new forest is first loaded by this
module as a program, where that harms no other call.
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from fnmesh_protos.errors import Error, data_loss
from fnmesh_protos.settings import module_command
from fnmesh_worker.kernels.forests.forest import Forest

# A trial may take this much, and more in proportion to the size of the files.
_SECONDS, _BYTES_A_SECOND = 60, 1 << 20
_MEMORY, _MOST_GROWTH = 1 << 30, 64


@contextlib.contextmanager
def _as_folder(files: Mapping[str, bytes]) -> Iterator[str]:
    """The library reads a model only from a folder."""
    with tempfile.TemporaryDirectory(prefix="fnmesh-forest-") as folder:
        for name, content in files.items():
            (Path(folder) / name).write_bytes(content)
        yield folder


def load(files: Mapping[str, bytes], is_new: bool) -> Forest:
    """`files` are those of the model's folder, by their names without a prefix."""
    with _as_folder(files) as folder:
        if is_new and (cause := _failure_of_trial(folder, sum(map(len, files.values())))):
            raise data_loss(f"the decision forest cannot be read: {cause}; copy the model again")
        return Forest(folder)


def _failure_of_trial(folder: str, size: int) -> str | None:
    command = module_command(__name__, folder, str(_MEMORY + _MOST_GROWTH * size))
    try:
        done = subprocess.run(
            command, capture_output=True, timeout=_SECONDS + size / _BYTES_A_SECOND, check=False
        )
    except subprocess.TimeoutExpired:
        return "loading it does not end"
    if not done.returncode:
        return None
    return (
        done.stdout.decode(errors="replace").strip().replace(folder, "assets")[:300] or "the library crashes"
    )


def _try(folder: str, memory: int) -> int:
    import ydf  # noqa: F401 (its own memory must not count against the limit)

    limit = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE") + memory
    with contextlib.suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    try:
        Forest(folder)
    except Error:
        pass  # the worker's own load raises this again, with its code
    except Exception as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_try(sys.argv[1], int(sys.argv[2])))
