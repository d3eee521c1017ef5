"""Functions and SavedModels that hold tensorflow-text's tokenizers, on a mesh."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh_graph.library import check_ops
from tests import tf221
from tests.kernels.tokenizers import records
from tests.kernels.tokenizers.replay import Recording
from tests.storage.support import fails

SMALL = Recording()
CALL = SMALL.calls_of("SentencepieceTokenizeOp")[0]


@fnmesh.trace
def tokenize(x):
    handle = op.SentencepieceOp(model=SMALL.model(CALL["inputs"][0]["sentencepiece"]))
    with fnmesh.device("/job:worker/task:1"):
        return op.SentencepieceTokenizeOp(handle, x, 0, 1.0, False, False, False)


def test_a_sentencepiece_model_needs_no_stored_resource(mesh):
    outputs = tokenize.on(mesh)(SMALL.inputs(CALL)[1])
    assert list(map(records.digest, outputs)) == CALL["outputs"]
    assert not mesh.variables


def test_without_the_extra_the_refusal_says_how_to_install_it(tmp_path):
    library = tokenize.build(SMALL.inputs(CALL)[1]).library
    with fails("UNIMPLEMENTED", r"pip install '\.\[text\]'"):
        check_ops(library.function, None, {"Const": (), "Identity": ()})
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['sentencepiece'] = None\n")
    (tmp_path / "library.pb").write_bytes(library.SerializeToString())
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "fnmesh", "check", tmp_path / "library.pb"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode and "'.[text]'" in done.stdout + done.stderr


@pytest.mark.long
def test_exported_tokenizers_agree_with_tensorflow(mesh, tmp_path):
    tf221.run("-m", "tests.models.text_exports", tmp_path)
    answers = sorted(tmp_path.glob("*.json"))
    assert len(answers) == 8
    for path in answers:
        serve = mesh.load(path.with_suffix("")).signatures["serving_default"]
        for call in json.loads(path.read_text()):
            got = serve(x=records.from_json(call["x"]))
            assert got.keys() == call["y"].keys()
            for name, want in call["y"].items():
                np.testing.assert_array_equal(
                    got[name], records.from_json(want), f"{path.stem} {name}", strict=True
                )
