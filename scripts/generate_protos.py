"""Regenerates the Python code for every .proto file. Usage: python scripts/generate_protos.py [OUT]"""

import sys
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parents[1] / "protos"


def main(out: str = str(ROOT)) -> int:
    includes = [f"-I{ROOT}", f"-I{files('grpc_tools') / '_proto'}"]
    sources = [str(path) for path in sorted(ROOT.rglob("*.proto"))]
    return protoc.main(["protoc", *includes, f"--python_out={out}", f"--pyi_out={out}", *sources])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
