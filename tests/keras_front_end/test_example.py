import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/two_tower.py"


def test_two_feeders_train_one_model_that_tensorflow_then_serves():
    printed = subprocess.check_output(
        [sys.executable, EXAMPLE, "--table-mib", "8", "--steps", "60"], text=True
    )
    assert "took 120 steps" in printed
    assert "the same scores" in printed
    assert float(re.search(r"new clicks is ([\d.]+);", printed)[1]) < 0.65
