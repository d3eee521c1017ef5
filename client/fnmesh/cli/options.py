"""The options that say which mesh a command uses. Each group is one parameter of the command."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import fnmesh
from fnmesh.cli.common import Plugins, errors
from fnmesh_graph.pictures.labels import counted

DEFAULT_ADDRESS = "127.0.0.1:7420"
TLS_PANEL = "TLS (the token is read from FNMESH_TOKEN)"


def _pem_file(variable: str, meaning: str) -> Any:
    return typer.Option(
        envvar=variable, exists=True, dir_okay=False, metavar="FILE", help=meaning, rich_help_panel=TLS_PANEL
    )


@dataclass(frozen=True)
class TlsFiles:
    tls_ca: Annotated[Path | None, _pem_file("FNMESH_TLS_CA", "The authority to trust.")] = None
    tls_cert: Annotated[Path | None, _pem_file("FNMESH_TLS_CERT", "This process's certificate.")] = None
    tls_key: Annotated[Path | None, _pem_file("FNMESH_TLS_KEY", "The certificate's key.")] = None

    @property
    def tls(self) -> fnmesh.TLS | None:
        files = self.tls_ca, self.tls_cert, self.tls_key
        return fnmesh.TLS(*files) if any(files) else None


@dataclass(frozen=True)
class WholeMesh(TlsFiles):
    address: Annotated[
        str, typer.Option(envvar="FNMESH_ADDRESS", metavar="HOST:PORT", help="The coordinator.")
    ] = DEFAULT_ADDRESS

    def connect(self) -> fnmesh.Mesh:
        return fnmesh.connect(self.address, tls=self.tls)


@dataclass(frozen=True)
class _InNamespace(TlsFiles):
    namespace: Annotated[
        str, typer.Option(metavar="NAME", help="The namespace of functions, variables and models.")
    ] = "default"

    def _connect_to(self, address: str) -> fnmesh.Mesh:
        return fnmesh.connect(address, namespace=self.namespace, tls=self.tls)


@dataclass(frozen=True)
class ServedMesh(_InNamespace, WholeMesh):
    def connect(self) -> fnmesh.Mesh:
        return self._connect_to(self.address)


@dataclass(frozen=True)
class AnyMesh(_InNamespace):
    """A private mesh, unless an address is typed: the environment must not send a trial to a real one."""

    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use this coordinator, and not a private mesh.")
    ] = None
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="The size of the private mesh.")] = 2
    plugins: Plugins = None

    def open(self, allow: Sequence[str] = ()) -> fnmesh.Mesh:
        if self.address is not None:
            return self._connect_to(self.address)
        with errors.status(f"Starting {counted(self.workers, 'worker')}"):
            return fnmesh.local(self.workers, plugins=self.plugins or (), allow=allow)


def with_group(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of the command's last parameter, a group, in place of that parameter."""
    *own, last = inspect.signature(command).parameters.values()
    group = last.annotation
    fields = [
        inspect.Parameter(field.name, last.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in dataclasses.fields(group)
    ]

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        options = group(**{field.name: given.pop(field.name) for field in fields})
        command(**given, **{last.name: options})

    vars(gather)["__signature__"] = inspect.Signature([*own, *fields])
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *fields)}
    return gather
