import os
import threading
import uuid

import pytest

from fnmesh_storage.files import Access, BlockCache, web_client
from tests.storage.support import WebServer


@pytest.fixture
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def web(tmp_path, no_proxies, monkeypatch):
    monkeypatch.setattr(web_client, "FIRST_PAUSE_SECONDS", 0.001)
    (tmp_path / "site").mkdir()
    with WebServer(tmp_path / "site") as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_endpoint, no_proxies, monkeypatch):
    """A folder in a new bucket. Nothing is looked up in the user's settings or on another host."""
    import s3fs

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    options = {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": s3_endpoint,
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    bucket = uuid.uuid4().hex
    s3fs.S3FileSystem(**options).mkdir(bucket)
    url = f"s3://{bucket}/models"
    return Access([url], options={"s3": options}, cache=BlockCache()).folder(url)


@pytest.fixture(params=["local", "memory", "s3"])
def folder(request, tmp_path):
    """An empty folder on each kind of file system that can be written."""
    if request.param == "s3":
        return request.getfixturevalue("s3")
    place = tmp_path / "folder" if request.param == "local" else f"memory://{uuid.uuid4().hex}/folder"
    return Access([place], cache=BlockCache(block_size=64)).folder(place)
