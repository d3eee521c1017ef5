import os
import subprocess
import sys

import pytest

from tests.server.support import ROOT


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ("def test(): pytest.skip('needs a GPU')", True),
        ("def test(): pytest.skip('a tool is missing')", False),
        ("pytest.importorskip('absent_module')", False),
    ],
)
def test_ci_allows_only_the_listed_skips(tmp_path, source, passes):
    (tmp_path / "test_one.py").write_text(f"import pytest\n{source}\n")
    variables = {**os.environ, "FNMESH_EXPECTED_SKIPS_ONLY": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", tmp_path]
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode == 0, "does not expect" not in done.stdout) == (passes, passes), done.stdout
