"""The names that one client has given to the mesh's workers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fnmesh_graph import devices
from fnmesh_protos.errors import Error, invalid


def task_name(job: str, index: int) -> str:
    return f"/job:{job}/replica:0/task:{index}"


@dataclass(frozen=True)
class Cluster:
    """A client's view of the cluster. A *label* is the full name that the client has for a device."""

    client: str = ""  # the name of the client's own task
    devices: Mapping[str, str] = field(default_factory=dict)  # the mesh's, by label

    def with_task(self, task: str, worker: str, own: list[str]) -> "Cluster":
        """Adds a worker under a task's name. `own` are its devices, such as `device:CPU:0`."""
        added = {f"{task}/{device}": f"{worker}/{device}" for device in own}
        return replace(self, devices={**self.without(worker).devices, **added})

    def without(self, worker: str) -> "Cluster":
        kept = {label: name for label, name in self.devices.items() if devices.worker_of(name) != worker}
        return replace(self, devices=kept)

    def is_client(self, label: str) -> bool:
        return devices.worker_of(label) == self.client

    def label(self, request: str, default: str = "") -> str:
        """Returns the device for a request, which is `default` if that suits.

        What asks for the client's device also gets `default`, since only tasks run ops here.
        """
        if request in self.devices:
            return request
        spec = devices.parse(request)._replace(kind=None, number=None)
        try:
            found = devices.matching(request, list(self.devices))
        except Error:
            if default and spec.allows(devices.parse(self.client)):
                return default
            raise foreign_device(request) from None
        near = (label for label in found if devices.worker_of(label) == devices.worker_of(default))
        return default if default in found else next(near, found[0])


def foreign_device(name: str) -> Error:
    return invalid(
        f"the device {name!r} belongs neither to a task of this mesh nor to the client; "
        "a cluster that uses a mesh can have no other servers"
    )
