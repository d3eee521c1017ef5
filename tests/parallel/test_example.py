import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# With None in its place, importing TensorFlow fails.
WITHOUT_TENSORFLOW = """
import runpy, sys
sys.modules["tensorflow"] = None
runpy.run_path("examples/data_parallel.py", run_name="__main__")
"""


def test_data_parallel_training_reaches_the_weights_of_one_worker():
    ran = subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW, "--epochs", "8"], cwd=ROOT, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert float(re.search(r"accuracy: ([\d.]+)% on 2 workers", ran.stdout)[1]) > 90
    assert float(re.search(r"their weights: (\S+)", ran.stdout)[1]) < 1e-4
