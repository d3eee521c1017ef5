"""The commands that edit the file of tokens and quotas. A running mesh follows the file."""

from pathlib import Path
from typing import Annotated

import typer

from fnmesh.cli.common import AsJson, errors, output, parse_size, print_json
from fnmesh.reports.tables import plain, table
from fnmesh_graph.library import check_name
from fnmesh_graph.pictures.labels import short_size
from fnmesh_protos import policy
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.policy import EVERY_NAMESPACE, Role

app = typer.Typer()
_tokens, _quotas = typer.Typer(no_args_is_help=True), typer.Typer(no_args_is_help=True)
app.add_typer(_tokens, name="token", help="Create, list and revoke the tokens of `fnmesh serve --tokens`.")
app.add_typer(_quotas, name="quota", help="Limit the memory and the calls of a namespace.")

File = Annotated[
    Path, typer.Option("--tokens", metavar="FILE", dir_okay=False, help="The file of tokens and quotas.")
]
Name = Annotated[str, typer.Argument(help="The name under which the log shows the token.")]
Namespace = Annotated[str, typer.Argument(help="A namespace, or '*' for each that has no quota of its own.")]


@_tokens.command()
def create(
    name: Name,
    file: File,
    role: Annotated[Role, typer.Option(help="What it may do.")],
    namespaces: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace",
            metavar="NAME",
            help="Where it may do so, or '*' for everywhere. Repeatable. "
            "By default, 'default' for call and write, and '*' for admin and worker.",
        ),
    ] = None,
) -> None:
    """Add a token, and print it. Only its hash is kept, so it is never shown again."""
    namespaces = namespaces or [EVERY_NAMESPACE if role in (Role.ADMIN, Role.WORKER) else "default"]
    for namespace in namespaces:
        check_name("namespace", namespace)
    secret = policy.new_secret()
    with policy.editing(file) as held:
        if any(token.name == name for token in held.tokens):
            raise invalid(f"a token is already named {name!r}; revoke it, or choose another name")
        held.tokens.add(name=name, role=role, namespaces=namespaces, sha256=policy.digest(secret.encode()))
    print(secret)


@_tokens.command()
def revoke(name: Name, file: File) -> None:
    """Remove a token. A mesh refuses it, and stops its calls, within about a second."""
    with policy.editing(file) as held:
        if name not in (names := [token.name for token in held.tokens]):
            raise not_found(
                f"{file} has no token named {name!r}; `fnmesh token list` shows those that it has"
            )
        del held.tokens[names.index(name)]
    errors.print(plain(f"Revoked {name}"))


@_tokens.command("list")
def list_tokens(file: File, as_json: AsJson = False) -> None:
    """Show each token's name, role and namespaces."""
    tokens = policy.read(file).tokens
    if as_json:
        print_json([{"name": x.name, "role": x.role, "namespaces": list(x.namespaces)} for x in tokens])
    else:
        rows = [(token.name, token.role, ", ".join(token.namespaces)) for token in tokens]
        output.print(table("Tokens", ["name", "role", "namespaces"], rows))


@_quotas.command("set")
def set_quota(
    namespace: Namespace,
    file: File,
    memory: Annotated[
        int | None,
        typer.Option(
            parser=parse_size, metavar="SIZE", help="Room for its variables, models and remote tensors."
        ),
    ] = None,
    calls: Annotated[
        int | None, typer.Option(min=1, max=1 << 31, metavar="N", help="How many calls may be in flight.")
    ] = None,
) -> None:
    """Give a namespace a quota. A limit that is left out stays as it is."""
    check_name("namespace", namespace)
    if memory is None and calls is None:
        raise invalid("a quota needs a limit; give --memory, --calls or both")
    if memory is not None and not 0 < memory < 1 << 63:
        raise invalid(f"{memory:,} bytes cannot be a quota; give a size such as 8GiB")
    with policy.editing(file) as held:
        own = [quota for quota in held.quotas if quota.namespace == namespace]
        quota = own[0] if own else held.quotas.add(namespace=namespace)
        quota.memory, quota.calls = memory or quota.memory, calls or quota.calls


@_quotas.command()
def remove(namespace: Namespace, file: File) -> None:
    """Take a namespace's quota away."""
    with policy.editing(file) as held:
        if namespace not in (names := [quota.namespace for quota in held.quotas]):
            raise not_found(f"{file} has no quota for {namespace!r}; `fnmesh quota list` shows those it has")
        del held.quotas[names.index(namespace)]


@_quotas.command("list")
def list_quotas(file: File, as_json: AsJson = False) -> None:
    """Show each namespace's limits."""
    quotas = policy.read(file).quotas
    if as_json:
        print_json(
            [{"namespace": x.namespace, "memory": x.memory or None, "calls": x.calls or None} for x in quotas]
        )
    else:
        rows = [(x.namespace, short_size(x.memory) if x.memory else "any", x.calls or "any") for x in quotas]
        output.print(table("Quotas", ["namespace", "memory", "calls"], rows))
