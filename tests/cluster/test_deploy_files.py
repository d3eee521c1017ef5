"""The files in `deploy/` are valid. `inside/deployments.py` runs their commands."""

import os
import shutil
import subprocess
import sys

import jsonpatch
import kubernetes_validate
import pytest
import yaml

from tests.cluster import manifests
from tests.server.support import ROOT, long_test

KUBERNETES = "1.32"  # the first in which a pod's index label is stable


@pytest.mark.parametrize(("folder", "count"), [("kubernetes", 4), ("kuberay", 4), ("standby/kubernetes", 7)])
def test_the_manifests_follow_the_schemas_of_kubernetes(folder, count):
    found = [item for (kind, _), item in manifests.objects(folder).items() if kind != "RayCluster"]
    if folder == "kuberay":  # the validator has no schema for a RayCluster, but has one for its pods
        pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "ray"}}
        found += [pod | {"template": group["template"]} for group in manifests.ray_groups()]
    assert len(found) == count
    for item in found:
        kubernetes_validate.validate(item, KUBERNETES, strict=True)


@pytest.mark.parametrize("file", ["compose.yaml", "standby/compose.yaml"])
def test_a_compose_file_needs_a_token_and_publishes_on_loopback_only(file):
    assert "to a secret of your own" in manifests.compose_config("", file).stderr
    checked = manifests.compose_config("secret", file)
    assert checked.returncode == 0, checked.stderr
    services = yaml.safe_load(checked.stdout)["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert ports and all("127.0.0.1" in str(port) for port in ports)


def test_the_services_of_compose_come_back_after_a_reboot():
    services = yaml.safe_load((manifests.DEPLOY / "compose.yaml").read_text())["services"]
    assert {service["restart"] for service in services.values()} == {"unless-stopped"}


def test_the_workers_of_both_kinds_of_mesh_differ_only_in_whom_they_join():
    plain, standby = (
        (manifests.DEPLOY / folder / "workers.yaml").read_text().splitlines()
        for folder in ("kubernetes", "standby/kubernetes")
    )
    assert [line for line in plain if "--join" not in line] == [
        line for line in standby if "--join" not in line
    ]


def test_a_gpu_worker_is_valid_and_has_a_folder_to_compile_in():
    workers = manifests.objects("kubernetes")["StatefulSet", "fnmesh-worker"]
    workers = jsonpatch.apply_patch(
        workers, yaml.safe_load((manifests.DEPLOY / "gpu/workers.patch.yaml").read_text())
    )
    kubernetes_validate.validate(workers, KUBERNETES, strict=True)
    (container,) = workers["spec"]["template"]["spec"]["containers"]
    assert "--gpus=0" in container["args"] and container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert {"name": "scratch", "mountPath": "/tmp"} in container["volumeMounts"]


def test_rays_nodes_can_reach_a_head_that_waits_for_them():
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "head"}}
    service |= manifests.ray_groups()[0]["headService"]
    kubernetes_validate.validate(service, KUBERNETES, strict=True)
    assert service["spec"]["publishNotReadyAddresses"]


def test_the_image_runs_as_a_user_that_kubernetes_knows_is_not_root():
    assert all(map(int, manifests.instructions("USER")[-1].split(":")))


def test_the_image_stands_in_for_tensorflow_servings():
    ports = "model-server --host=0.0.0.0 --port=8500 --rest_api_port=8501"
    for args, variables, expected in (
        ([], {}, "serve --listen=0.0.0.0:7420"),
        (["worker", "--join=a:1"], {"MODEL_NAME": "m"}, "worker --join=a:1"),
        ([], {"MODEL_NAME": "m"}, f"{ports} --model_name=m --model_base_path=/models/m"),
        (
            ["--a"],
            {"MODEL_BASE_PATH": "s3://b"},
            f"{ports} --model_name=model --model_base_path=s3://b/model --a",
        ),
    ):
        assert " ".join(manifests.image_arguments(args, variables)).startswith(expected)


@long_test
def test_the_package_installs_from_what_the_images_context_holds(tmp_path):
    """Its dependencies are left out, but pip still fetches the build backend."""
    context, prefix = tmp_path / "source", tmp_path / "installed"
    context.mkdir()
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().split("\n") if line[:1] == "!"):
        (context / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    install = manifests.instructions("RUN")[0].replace("/installed", str(prefix))
    variables = os.environ | {"EXTRAS": "ray"}
    subprocess.run(
        f"{sys.executable} -m {install} --no-deps", shell=True, cwd=context, env=variables, check=True
    )
    assert (prefix / "bin" / "fnmesh").exists()
    assert list(prefix.rglob("fnmesh_graph/signatures.txt"))
