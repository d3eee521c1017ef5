"""The kernels, one module to a family of ops. `registry` says how to write one."""

import importlib
import pkgutil


def load_all() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
