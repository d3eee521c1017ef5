import pytest

from tests.serving import exports
from tests.serving.support import ModelServer


@pytest.fixture(scope="session")
def plus(tmp_path_factory):
    """Models by what they add to half of their input."""
    folder = tmp_path_factory.mktemp("plus")
    return {offset: exports.half_plus(folder / str(offset), offset) for offset in (2, 3)}


@pytest.fixture(scope="session")
def assorted(tmp_path_factory):
    return exports.assorted(tmp_path_factory.mktemp("assorted") / "1")


@pytest.fixture(scope="session")
def server(tmp_path_factory, plus, assorted):
    """Serves two versions of `half`, and `assorted`. Its config files are saved as Windows saves them."""
    folder = tmp_path_factory.mktemp("server")
    exports.publish(plus[2], folder / "half/00000123")
    exports.publish(plus[3], folder / "half/124")
    texts = {
        "models": f"""model_config_list {{
            config {{ name: "half" base_path: "{folder}/half" model_platform: "tensorflow"
                      model_version_policy {{ all {{}} }} version_labels {{ key: "stable" value: 123 }} }}
            config {{ name: "assorted" base_path: "{assorted.parent}" }}
        }}""",
        "monitoring": "prometheus_config { enable: true }",
    }
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    with ModelServer(
        f"--model_config_file={folder}/models",
        f"--monitoring_config_file={folder}/monitoring",
        f"--grpc_socket_path={folder}/socket",
        "--allow_version_labels_for_unavailable_models",
        "--file_system_poll_wait_seconds=0.1",
        "--rest_api_timeout_in_ms=3000",
        "--rest_api_enable_cors_support=true",
        "--grpc_channel_arguments=grpc.max_connection_idle_ms=600000,grpc.lb_policy_name=pick_first",
        "--tensorflow_inter_op_parallelism=4",
        "--workers=2",
        "--front-ends=2",
        "--http=127.0.0.1:0",
    ) as running:
        running.folder = folder
        running.page_url = running.process.stdout.readline().split()[-1]
        yield running
