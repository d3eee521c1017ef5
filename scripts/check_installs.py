"""Installs both distributions outside the checkout, from each kind of source, and uses them.

A git URL gives the last commit; the wheel and the source distribution give the working tree.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")
KINDS = ("wheel", "sdist", "git")
FOLDERS = {"fnmesh": ROOT, "fnmesh-client": ROOT / "client"}
CLIENT_LIMIT_BYTES = 100e6
PATIENCE_SECONDS = 900
SERVE_OPTIONS = ("--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--compile-cache=")
# Nothing may lead back to the checkout, or to a mesh of the user's.
VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "FNMESH_"))}

# y = scale * x, with the scale in a checkpoint.
MODEL = """
meta_graphs {
  meta_info_def { tags: "serve" }
  graph_def {
    node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
    node { name: "scale" op: "VariableV2" attr { key: "dtype" value { type: DT_FLOAT } }
           attr { key: "shape" value { shape {} } } }
    node { name: "y" op: "Mul" input: ["scale", "x"] attr { key: "T" value { type: DT_FLOAT } } }
    node { name: "prefix" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } } }
    node { name: "keys" op: "Const" attr { key: "dtype" value { type: DT_STRING } }
           attr { key: "value" value { tensor {
             dtype: DT_STRING tensor_shape { dim { size: 1 } } string_val: "scale" } } } }
    node { name: "slices" op: "Const" attr { key: "dtype" value { type: DT_STRING } }
           attr { key: "value" value { tensor {
             dtype: DT_STRING tensor_shape { dim { size: 1 } } string_val: "" } } } }
    node { name: "saved" op: "RestoreV2" input: ["prefix", "keys", "slices"]
           attr { key: "dtypes" value { list { type: DT_FLOAT } } } }
    node { name: "restore" op: "Assign" input: ["scale", "saved"] attr { key: "T" value { type: DT_FLOAT } } }
  }
  saver_def { filename_tensor_name: "prefix:0" restore_op_name: "restore" version: V2 }
  signature_def { key: "serving_default" value {
    inputs { key: "x" value { name: "x:0" dtype: DT_FLOAT tensor_shape { dim { size: -1 } } } }
    outputs { key: "y" value { name: "y:0" dtype: DT_FLOAT tensor_shape { dim { size: -1 } } } }
  } }
}
"""

LOCAL_PROGRAM = """
import numpy as np
import fnmesh

with fnmesh.local(workers=2, compile_cache="") as mesh:
    mesh.variable("scale", np.float32(3))
    mesh.save("model/variables/variables")
    total = mesh.variable("total", np.float32(2), device="/job:worker/task:1")
    print(*mesh.register("variable_add.pbtxt")(1, total), total.read())
"""

# Under --strict, mypy also objects to a package that has no types.
TYPED_PROGRAM = """
import fnmesh
from fnmesh_protos.v1.status_pb2 import Status

reveal_type(fnmesh.connect("127.0.0.1:7420").workers()[0].pid)
reveal_type(Status().uptime_seconds)
"""


def require(is_true: object, problem: str) -> None:
    if not is_true:
        sys.exit(f"failed: {problem}")


def run(*command: str | Path, cwd: Path, status: int = 0) -> str:
    """Returns the command's output, or its errors if it is meant to fail."""
    done = subprocess.run(
        command, cwd=cwd, env=VARIABLES, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    shown = " ".join(map(str, command))
    require(done.returncode == status, f"{shown} ended with {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stderr if status else done.stdout


def expect(output: str, *parts: str) -> None:
    for part in parts:
        require(part in " ".join(output.split()), f"expected {part!r} in:\n{output}")


def source(distribution: str, kind: str, scratch: Path) -> str:
    """What a user would give to `pip install`."""
    folder = FOLDERS[distribution]
    if kind == "git":
        return f"git+{ROOT.as_uri()}" + ("" if folder == ROOT else f"#subdirectory={folder.name}")
    out = scratch / f"{distribution}-built"
    run(*UV, "build", f"--{kind}", "--out-dir", out, folder, cwd=scratch)
    return str(next(out.glob("fnmesh*")))


class Installation:
    """One distribution, in a new environment of its own."""

    def __init__(self, distribution: str, kind: str, scratch: Path, options: argparse.Namespace) -> None:
        self.scratch = scratch
        self.prefix = scratch / distribution
        self._python = self.prefix / "bin/python"
        wanted: list[str | Path] = [source(distribution, kind, scratch)]
        if options.versions == "pinned":
            wanted += ["--constraint", ROOT / "constraints.txt"]
        elif options.versions == "lowest":
            # Only what is named on the command line counts as direct.
            wanted += [
                "--resolution=lowest-direct",
                "--requirement",
                FOLDERS[distribution] / "pyproject.toml",
            ]
        run(*UV, "venv", "--python", options.python, self.prefix, cwd=scratch)
        if options.pip:
            pip = (sys.executable, "-m", "pip", "--python", self._python)
            run(*pip, "install", "--no-compile", *wanted, cwd=scratch)
        else:
            run(*UV, "pip", "install", "--python", self._python, *wanted, cwd=scratch)
        (self.site,) = self.prefix.glob("lib/python*/site-packages")
        folders = (path.stem.lower().split("-") for path in self.site.glob("*.dist-info"))
        self.versions = {name.replace("_", "-"): version for name, version in folders}
        self.version = self.versions[distribution]
        # Taken before any import leaves bytecode.
        self.size = sum(path.stat().st_size for path in self.site.rglob("*") if path.is_file())

    def python(self, program: str, status: int = 0) -> str:
        return run(self._python, "-c", program, cwd=self.scratch, status=status)

    def fnmesh(self, *args: str, status: int = 0) -> str:
        return run(self.prefix / "bin/fnmesh", *args, cwd=self.scratch, status=status)

    def mypy(self, program: str) -> str:
        mypy = (*UV, "tool", "run", "--constraint", ROOT / "constraints.txt", "mypy", "--strict")
        return run(*mypy, "--python-executable", self._python, "-c", program, cwd=self.scratch)

    @contextlib.contextmanager
    def serving(self) -> Iterator[tuple[str, str]]:
        """Gives the address of a new mesh, and the URL of its status page."""
        command = [self.prefix / "bin/fnmesh", "serve", *SERVE_OPTIONS]
        with subprocess.Popen(
            command, cwd=self.scratch, env=VARIABLES, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                ready, page = server.stdout.readline(), server.stdout.readline()
                expect(ready + page, "listening on", "status page at")
                yield ready.split()[-1], page.split()[-1]
            finally:
                server.terminate()


def check_contents(installation: Installation, *unwanted: str) -> None:
    present = [name for name in installation.versions if name.startswith(unwanted)]
    require(not present, f"{installation.prefix.name} brought {present}")
    for path in (ROOT / "protos").rglob("*.proto"):
        name = path.relative_to(ROOT / "protos")
        require((installation.site / name).exists(), f"{installation.prefix.name} lacks {name}")
    expect(installation.fnmesh("--version"), f"fnmesh {installation.version}")


def check_commands(installation: Installation, address: str) -> None:
    mesh = (f"--address={address}", f"--namespace={installation.prefix.name}")
    explained = installation.fnmesh("run", *mesh, "--explain", "variable_add.pbtxt", "1", "2@/task:1")
    expect(explained, "float32[] 9.", "task:0", "task:1")
    installation.fnmesh("load", *mesh, "model")
    results = json.loads(installation.fnmesh("run", *mesh, "--json", "model", "x=[1, 2]"))
    require(results["y"]["value"] == [3, 6], f"the model gave {results}")


def check_status_page(url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path, part in (("", "<h1>fnmesh</h1>"), ("status.css", "body")):
        with direct.open(url + path, timeout=PATIENCE_SECONDS) as response:
            expect(response.read().decode(), part)


def check_client_alone(client: Installation) -> None:
    advice = "only fnmesh-client is installed"
    expect(client.python(LOCAL_PROGRAM, status=1), advice)
    for args in (["serve"], ["worker", "--join=127.0.0.1:1"], ["ops"]):
        expect(client.fnmesh(*args, status=1), advice)


def check(kind: str, scratch: Path, options: argparse.Namespace) -> None:
    started = time.monotonic()
    shutil.copy(ROOT / "examples/variable_add.pbtxt", scratch)
    (scratch / "model").mkdir()
    (scratch / "model/saved_model.pbtxt").write_text(MODEL)
    whole, client = (Installation(distribution, kind, scratch, options) for distribution in FOLDERS)
    check_contents(whole, "tensorflow", "ray")
    check_contents(client, "tensorflow", "ray", "jax")
    if options.versions != "lowest":  # the old wheels are larger
        require(client.size < CLIENT_LIMIT_BYTES, f"the client takes {client.size / 1e6:.0f} MB")
    check_client_alone(client)
    expect(whole.python(LOCAL_PROGRAM), "9.0 3.0")
    with whole.serving() as (address, page):
        check_commands(whole, address)
        check_commands(client, address)
        check_status_page(page)
    for installation in (whole, client):
        if options.types:
            expect(installation.mypy(TYPED_PROGRAM), 'is "int"', 'is "float"')
        main = ", ".join(f"{name} {installation.versions[name]}" for name in ("grpcio", "protobuf", "numpy"))
        print(f"{kind}: {installation.prefix.name} works; {installation.size / 1e6:.0f} MB, with {main}")
    print(f"{kind}: took {time.monotonic() - started:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument(
        "--versions", choices=("pinned", "lowest", "newest"), default="pinned", help="of the dependencies"
    )
    parser.add_argument("--pip", action="store_true", help="install with pip, which is slower than uv")
    parser.add_argument("--types", action="store_true", help="also ask mypy about a user's program")
    options = parser.parse_args()
    if options.pip and options.versions == "lowest":
        parser.error("pip cannot choose the lowest versions; leave --pip out")
    for kind in options.kinds:
        with tempfile.TemporaryDirectory(prefix="fnmesh-") as scratch:
            check(kind, Path(scratch), options)


if __name__ == "__main__":
    main()
