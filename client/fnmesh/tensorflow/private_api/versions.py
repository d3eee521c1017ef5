"""Warns of a TensorFlow or a Keras whose private members fnmesh has not been tested with."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def importing(library: str, version: str, tested: str) -> Iterator[None]:
    """Surrounds the imports of a library's private members. `tested` is its major and minor version."""
    advice = f"fnmesh uses private parts of {library}, and is tested with {tested}, not {version}"
    cure = f"install {library} {tested}"
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(f"{advice}, which lacks one ({error}); {cure}") from error
    if version.split(".")[:2] != tested.split("."):
        warnings.warn(f"{advice}; if something fails, {cure}", stacklevel=2)
