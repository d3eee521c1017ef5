"""Exports the survey's models, compares fnmesh with TensorFlow on each, and prints the table.

Exports and results are kept, so a run that was stopped goes on where it was. The exit status is 1 unless
every chosen model agrees.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import fnmesh
from survey.comparing import Result, compare
from survey.table import row, table

ROOT = Path(__file__).parent.parent
# Each module of `survey.exporters`, and the environment under build/ in which it runs.
ENVIRONMENTS = {
    "applications": "tf221",
    "keras_examples": "tf221",
    "keras_hub": "tf221",
    "transformers": "tf221",
    "libraries": "tf221",
    "recommenders": "surveyor",
    "jax": "surveyor",
    "add_ons": "tf215",
    "estimators": "tf215",
    "model_garden": "tf215",
    "probability": "tf215",
    "ranking": "tf215",
}


def python(environment: str) -> Path:
    return ROOT / "build" / environment / "bin/python"


def export(root: Path, patterns: list[str]) -> bool:
    """Returns whether every chosen model could be exported."""
    succeeded = True
    for library, environment in ENVIRONMENTS.items():
        if chosen := [pattern for pattern in patterns if Path(library).match(pattern.split("/")[0])]:
            command = [python(environment), "-m", f"survey.exporters.{library}", root / library, *chosen]
            succeeded &= subprocess.run(list(map(str, command)), cwd=ROOT, stdout=sys.stderr).returncode == 0
    return succeeded


def compare_all(folders: list[Path]) -> None:
    command = [str(python("tf221")), "-m", "survey.judge"]
    with (
        subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as judge,
        fnmesh.local(workers=1) as mesh,
    ):
        for folder in folders:
            result = compare(mesh, judge, folder)
            (folder / "result.json").write_text(json.dumps(dataclasses.asdict(result)))
            print(row(folder, result), file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m survey", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*/*"], help="such as 'keras_hub/*' or jax/flax_cnn")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build/survey", help="keeps exports and results"
    )
    parser.add_argument("--again", action="store_true", help="compares models that have a result, too")
    parser.add_argument("--no-export", action="store_true", help="takes only the exports that are there")
    options = parser.parse_args()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    root = options.folder.absolute()
    patterns = [pattern if "/" in pattern else f"{pattern}/*" for pattern in options.patterns]
    exported = options.no_export or export(root, patterns)
    matches = {pattern: [path.parent for path in root.glob(f"{pattern}/export.json")] for pattern in patterns}
    if unmatched := [pattern for pattern, found in matches.items() if not found]:
        parser.error(f"No exported model matches {', '.join(unmatched)}.")
    folders = sorted({folder for found in matches.values() for folder in found})
    if pending := [folder for folder in folders if options.again or not (folder / "result.json").exists()]:
        compare_all(pending)
    results = {folder: Result(**json.loads((folder / "result.json").read_text())) for folder in folders}
    print(table(results))
    return 0 if exported and all(result.verdict == "agrees" for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
