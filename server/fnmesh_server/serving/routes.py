"""The table in which a request finds its model's version.

Errors keep the key words of TensorFlow Serving's.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from grpc import StatusCode

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.model_files import DEFAULT_SIGNATURE
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.saved_model_pb2 import SignatureDef
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.front_end_pb2 import Routes
from fnmesh_protos.v1.serving_pb2 import GetModelStatusResponse, ModelSpec, SignatureDefMap
from fnmesh_server.serving.batching import BatchingPolicy
from fnmesh_storage.model_functions import flatten

_MOST_LISTED = 20


class Signature(NamedTuple):
    key: str
    method: str
    inputs: Mapping[str, DType]  # in the order in which a call takes them
    defaults: Mapping[str, Tensor]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, key: str, definition: SignatureDef) -> "Signature":
        inputs = {name: dtypes.from_enum(info.dtype) for name, info in flatten(definition.inputs).items()}
        defaults = {name: tensors.from_proto(x) for name, x in definition.defaults.items() if name in inputs}
        return cls(key, definition.method_name, inputs, defaults, tuple(flatten(definition.outputs)))


class Version:
    """A version of a model that can take requests."""

    def __init__(self, namespace: str, name: str, described: Routes.Version) -> None:
        self.namespace = namespace
        self.name = name
        self.number: int = described.number
        self.id: str = described.id
        self.only_reads: bool = described.only_reads
        self.batching = BatchingPolicy.of(described.batching) if described.HasField("batching") else None
        self.targets: dict[tuple[str, tuple[str, ...]], list[Routes.Target]] = defaultdict(list)
        for target in described.targets:
            self.targets[target.signature, tuple(target.outputs)].append(target)
        self._described = described
        self._signatures: dict[str, Signature] = {}

    def signature(self, key: str, if_absent: StatusCode = StatusCode.INVALID_ARGUMENT) -> Signature:
        key = key or DEFAULT_SIGNATURE
        if key not in self._signatures:
            if key in self._described.refusals:
                raise rpc.from_failure(self._described.refusals[key])
            if key not in self._described.signatures:
                problem = (
                    f'Serving signature key "{key}" not found in the model {self.name!r}'
                    if if_absent is StatusCode.FAILED_PRECONDITION
                    else f'Serving signature name: "{key}" not found in signature def. '
                    f"No signature was found with the name: {key}"
                )
                raise Error(if_absent, f"{problem}; use one of {_listed(self._described.signatures)}")
            self._signatures[key] = Signature.of(key, self._described.signatures[key])
        return self._signatures[key]

    def definitions(self) -> SignatureDefMap:
        return SignatureDefMap(
            signature_def={**self._described.signatures, **self._described.other_signatures}
        )

    def spec(self, signature: str = "") -> ModelSpec:
        spec = ModelSpec(name=self.name, signature_name=signature)
        spec.version.value = self.number
        return spec


class RouteTable:
    def __init__(self, routes: Routes) -> None:
        self._models = {(model.namespace, model.name): model for model in routes.models}
        self._versions = {
            key: {described.number: Version(*key, described) for described in model.versions}
            for key, model in self._models.items()
        }

    def find(self, namespace: str, spec: ModelSpec) -> Version:
        versions, number = self._versions.get((namespace, spec.name), {}), self._number(namespace, spec)
        if found := versions.get(max(versions, default=0) if number is None else number):
            return found
        wanted = f"Latest({spec.name})" if number is None else f"Specific({spec.name}, {number})"
        if versions:
            cure = f"ask for one of the versions {_listed(versions)}"
        elif (model := self._models.get((namespace, spec.name))) is not None:
            cure = (
                "no version is available, and the model's status says why"
                if model.statuses
                else "its base path has no version; export the model there, to a folder named by a number"
            )
        else:
            names = {name: None for (own, name), held in self._versions.items() if held and own == namespace}
            cure = f"use one of the models {_listed(names)}" if names else "load the model first"
        raise not_found(f"Servable not found for request: {wanted}; {cure}")

    def has(self, version: Version) -> bool:
        """Returns whether this very load of a version can still take requests."""
        current = self._versions.get((version.namespace, version.name), {}).get(version.number)
        return current is not None and current.id == version.id

    def status(self, namespace: str, spec: ModelSpec) -> GetModelStatusResponse:
        number, model = self._number(namespace, spec), self._models.get((namespace, spec.name))
        if found := [own for own in (model.statuses if model else ()) if number in (None, own.version)]:
            return GetModelStatusResponse(model_version_status=found)
        which = "any versions" if number is None else f"version {number}"
        raise not_found(f"Could not find {which} of model {spec.name}; check its name and its base path")

    def _number(self, namespace: str, spec: ModelSpec) -> int | None:
        """Returns the version that a request asks for, or None for the latest."""
        if not spec.name:
            raise invalid("Missing ModelSpec: the request names no model; set model_spec.name")
        if not spec.HasField("version_label"):
            return spec.version.value if spec.HasField("version") else None
        model = self._models.get((namespace, spec.name))
        if model is None or spec.version_label not in model.labels:
            cure = f"use one of {_listed(model.labels)}" if model and model.labels else "the model has none"
            raise invalid(f"Unrecognized servable version label: {spec.version_label}; {cure}")
        return model.labels[spec.version_label]


def _listed(entries: Mapping[str, object] | Mapping[int, object]) -> str:
    return ", ".join(map(repr, sorted(entries)[:_MOST_LISTED]))
