"""Which files make up a SavedModel, and what is wrong with a path that does not hold one."""

import os
import re
from pathlib import Path
from typing import Protocol

from fnmesh_protos.errors import Error, failed_precondition, invalid, not_found, unimplemented

DEFAULT_SIGNATURE = "serving_default"
WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
# Enough of a file to tell its kind.
HEAD_BYTES = 64

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+._:-]*://")
_VERSION = re.compile(r"[0-9]{1,18}")
_LFS_POINTER = b"version https://git-lfs."
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_KERAS_CURE = "load it with keras.saving.load_model, call model.export(folder), and give that folder"
_CHECKPOINT_CURE = "rebuild the model, restore it, and export it with tf.saved_model.save or model.export"
_CHECKPOINT_FILE = re.compile(r"checkpoint|.*\.(index|meta|data-\d+-of-\d+)")


class Listing(Protocol):
    """A folder, local or not. One that cannot be listed seems empty."""

    def exists(self, name: str) -> bool: ...

    def names(self) -> list[str]: ...

    def child(self, name: str) -> "Listing": ...


def files_to_upload(path: str | os.PathLike[str]) -> list[str]:
    """Returns the files that serving the model at `path` needs, relative to it, with forward slashes.

    Of a folder of versions, only the newest version's files are listed.
    """
    root = Path(path)
    try:
        if root.is_file():
            raise explain_file(str(root), _head(root))
        if not root.is_dir():
            if Path(f"{root}.index").is_file():
                raise invalid(f"{root} is a checkpoint, which has no graph to run; {_CHECKPOINT_CURE}")
            raise not_found(f"{root} does not exist; give the folder that holds saved_model.pb")
        graph = root / find_graph_file(_LocalListing(root), str(root))
        variables = graph.parent / "variables"
        files = [graph, *variables.glob("variables.index"), *sorted(variables.glob("variables.data-*-of-*"))]
        files += [*_files_below(graph.parent / "assets", frozenset()), *graph.parent.glob(WARM_UP_FILE)]
        for file in files:
            refuse_lfs_pointer(str(file), _head(file))
    except OSError as error:
        raise failed_precondition(
            f"cannot read {error.filename}: {error.strerror}; check its permissions and where its links lead"
        ) from error
    return [file.relative_to(root).as_posix() for file in files]


def is_url(source: str) -> bool:
    return _URL.match(source) is not None


def is_model_file(name: str) -> bool:
    """Returns whether a file is one that people take for a model, though only a folder is one."""
    return name.lower() in GRAPH_FILES or name.lower().endswith(_KERAS_SUFFIXES)


def name_and_version(source: str) -> tuple[str, int | None]:
    """Returns what a path or URL suggests: `models/ranker/3` is version 3 of `ranker`."""
    above, _, last = source.rstrip("/").rpartition("/")
    if _VERSION.fullmatch(last) and (name := above.rpartition("/")[2]):
        return name, int(last)
    return last, None


def numbered_versions(folder: Listing) -> dict[int, str]:
    """Returns the name of each subfolder that is a number, by that number."""
    return {
        int(name): name for name in folder.names() if _VERSION.fullmatch(name) and not folder.exists(name)
    }


def find_graph_file(folder: Listing, label: str) -> str:
    """Returns the relative name of the graph file in a model's folder, or in the newest of its numbered
    versions.
    """
    if graph := _graph_file(folder):
        return graph
    if not (versions := numbered_versions(folder)):
        raise _explain_folder(label, folder.names())
    # Falling back to an older version would hide a failed export.
    newest = versions[max(versions)]
    if graph := _graph_file(folder.child(newest)):
        return f"{newest}/{graph}"
    cause = _explain_folder(f"{label}/{newest}", folder.child(newest).names())
    raise Error(cause.code, f"the newest version cannot be loaded: {cause.message}")


def refuse_lfs_pointer(label: str, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise _lfs_pointer(label)


def explain_file(label: str, head: bytes) -> Error:
    """Returns the error for a single file that was given in place of a model's folder."""
    name = label.rpartition("/")[2].lower()
    if head.startswith(_LFS_POINTER):
        return _lfs_pointer(label)
    if name in GRAPH_FILES:
        return invalid(f"{label} is only one file of a SavedModel; give the folder that holds it")
    if name.endswith(_KERAS_SUFFIXES) or head.startswith(b"\x89HDF"):
        return invalid(f"{label} is a Keras file, which has no graph to run; {_KERAS_CURE}")
    if _CHECKPOINT_FILE.fullmatch(name):
        return invalid(f"{label} belongs to a checkpoint, which is not a SavedModel; {_CHECKPOINT_CURE}")
    if name.endswith((".pb", ".pbtxt")):
        return invalid(f"{label} is not a SavedModel folder; if it is a frozen graph, use register_graph")
    if name.endswith((".zip", ".tar", ".tgz", ".gz")):
        return invalid(f"{label} is an archive; unpack it, and give the folder that holds saved_model.pb")
    return invalid(f"{label} is a file, but a SavedModel is a folder; give the one that holds saved_model.pb")


def _explain_folder(label: str, names: list[str]) -> Error:
    if "saved_model.cpb" in names:
        return unimplemented(
            f"{label} is a chunked SavedModel; export it again without experimental_image_format"
        )
    if keras := [name for name in names if name.lower().endswith(_KERAS_SUFFIXES)]:
        return invalid(f"{label} has no saved_model.pb, only the Keras file {keras[0]}; {_KERAS_CURE}")
    if "variables.index" in names:
        return invalid(f"{label} holds only the variables of a SavedModel; give the folder above it")
    if any(_CHECKPOINT_FILE.fullmatch(name) for name in names):
        return invalid(f"{label} holds a checkpoint, but no saved_model.pb; {_CHECKPOINT_CURE}")
    if not names:
        return not_found(
            f"{label} has no saved_model.pb, and is missing, empty or cannot be listed; give the folder "
            "that holds that file, with its version number if it has one"
        )
    shown = ", ".join(ascii(name) for name in names[:8]) + (", ..." if len(names) > 8 else "")
    return not_found(
        f"{label} has no saved_model.pb and no numbered versions, only {shown}; "
        "give the folder that holds that file, or export the model again"
    )


def _lfs_pointer(label: str) -> Error:
    return failed_precondition(
        f"{label} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
    )


def _graph_file(folder: Listing) -> str | None:
    return next((name for name in GRAPH_FILES if folder.exists(name)), None)


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(HEAD_BYTES)


def _files_below(folder: Path, ancestors: frozenset[Path]) -> list[Path]:
    """Follows links, as download caches are made of them, but not in circles."""
    if not folder.is_dir() or folder.resolve() in ancestors:
        return []
    files = []
    for path in sorted(folder.iterdir()):
        files += [path] if path.is_file() else _files_below(path, ancestors | {folder.resolve()})
    return files


class _LocalListing:
    def __init__(self, path: Path) -> None:
        self._path = path

    def exists(self, name: str) -> bool:
        return (self._path / name).is_file()

    def names(self) -> list[str]:
        return sorted(os.listdir(self._path))

    def child(self, name: str) -> "_LocalListing":
        return _LocalListing(self._path / name)
