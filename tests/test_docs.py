"""The manual's `python` blocks run, a page at a time. A block marked `py` is a fragment."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "[array(9., dtype=float32)] 3.0"),
        ("docs/client.md", "its resource lives here"),
        pytest.param("docs/keras.md", "[1. 5.]", marks=pytest.mark.long),
        ("docs/large-models.md", "[7. 2. 1.]"),
        ("docs/contributing.md", "(Ref(name='x', output=0),)"),
        pytest.param("docs/models.md", "[[7.]]", marks=pytest.mark.long),
        pytest.param("docs/engines.md", "NumPy: Digamma has no ONNX form", marks=pytest.mark.long),
        ("docs/gradients.md", "86.0 [0 2] [6. 8.]"),
        ("docs/checkpoints.md", "['total'] 2.0"),
        ("docs/parallel.md", "[3. 6.]"),
        pytest.param("docs/tensorflow-cluster.md", "3.0", marks=pytest.mark.long),
        pytest.param("docs/training.md", "[2. 3.]", marks=pytest.mark.long),
        ("docs/plugins.md", "[ 0. 20.]"),
        ("docs/writing-functions.md", "111 41"),
    ],
)
def test_the_examples_run(page, printed, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)))
    assert printed in subprocess.check_output([sys.executable, script], cwd=ROOT, text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
