"""What the workers are told when one of them joins."""

from collections.abc import Iterator, Sequence

from fnmesh_protos.transport import link_versions
from fnmesh_protos.v1.link_pb2 import Message, Peers, Welcome
from fnmesh_server.state.membership import Member
from fnmesh_server.transactions.actions import Send


def greetings(newcomer: Member, connected: Sequence[Member]) -> Iterator[Send]:
    """Yields the newcomer's name and every address for it, and its address for the others."""
    yield Send(newcomer.name, Message(welcome=Welcome(name=newcomer.name, link=link_versions.OWN)))
    for worker in connected:
        news = connected if worker is newcomer else [newcomer]
        yield Send(worker.name, Message(peers=Peers(addresses={own.name: own.join.address for own in news})))
