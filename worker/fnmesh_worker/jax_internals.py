"""The only module that touches private members of JAX."""

import logging

import jax

log = logging.getLogger(__name__)

VERSION = ".".join(jax.__version__.split(".")[:2])
TESTED_VERSIONS = ("0.10", "0.11")


def use_as_compilation_cache(store: object) -> bool:
    """Has JAX keep compiled code in `store`, for which it has no public way. Returns whether it will."""
    if VERSION not in TESTED_VERSIONS:
        log.warning(
            "compiled code is not kept on disk: that uses private parts of JAX, and is tested with %s, "
            "not %s; install one of those", " and ".join(TESTED_VERSIONS), jax.__version__,
        )  # fmt: skip
        return False
    from jax._src import compilation_cache

    vars(compilation_cache)["get_file_cache"] = lambda path: (store, path)
    return True


def load_lapack() -> None:
    """Finds the routines behind LAPACK's custom calls, which JAX does only when it writes one itself."""
    from jax._src.lax import linalg

    linalg.initialize_lapack()


def silence_plugin_discovery() -> None:
    """Keeps an installed CUDA plugin from logging a traceback when it finds no GPU."""
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)
