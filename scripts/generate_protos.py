"""Regenerates the Python code for every .proto file."""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROTOS = ROOT / "protos"
# Generated code refuses a runtime older than its compiler, so this release sets our lowest protobuf.
COMPILER_VERSION = "1.76.0"
# It cannot share an environment with a newer protobuf.
COMPILER = ROOT / "build" / f"grpcio-tools-{COMPILER_VERSION}"


def install_compiler() -> None:
    if not (COMPILER / "grpc_tools").exists():
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", COMPILER]
        subprocess.run([*install, f"grpcio-tools=={COMPILER_VERSION}"], check=True)


def generate(out: Path) -> int:
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}"]
    sources = sorted(PROTOS.rglob("*.proto"))
    outputs = [f"--python_out={out}", f"--pyi_out={out}"]
    return subprocess.run([*protoc, *outputs, *sources], cwd=COMPILER, check=False).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=PROTOS)
    parser.add_argument("--install-only", action="store_true", help="fetch the compiler, and stop")
    options = parser.parse_args()
    install_compiler()
    if not options.install_only:
        sys.exit(generate(options.out.resolve()))
