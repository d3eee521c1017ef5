# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
LONG := FNMESH_LONG_TESTS=1 $(BIN)/pytest --quiet --numprocesses 2
JAX_PIN := $(patsubst jax%,%,$(shell grep '^jax==' constraints.txt))
# Every process would otherwise compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test long lint installs benchmark traffic survey gpu h100 generate constraints

demo: .venv/fnmesh
	$(BIN)/fnmesh run examples/variable_add.pbtxt 1 2@/job:worker/task:1 --explain

test: .venv/test build/postgres/ready
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# A slice of what `test` leaves out: one fault of each kind, and some long tests of each feature.
long: .venv/test build/postgres/ready build/tf221/ready build/text-corpus/ready build/h100/ready
	FNMESH_FAULTS=12 $(BIN)/pytest --quiet tests/faults/test_faults.py
	$(LONG) --dist loadfile -m long tests/faults/test_failovers.py tests/standby/test_upgrades.py tests/standby/test_tokens.py
	$(LONG) -m long tests/server/test_backup.py tests/server/test_staging.py tests/server/test_state_folder.py tests/roles \
		tests/serving/test_replicas.py
	$(LONG) -m long tests/training/test_failover.py tests/eager tests/test_docs.py -k '10-False or parameter_server or examples_run'
	$(BIN)/python -m benchmarks.h100 lstm_train
	$(LONG) tests/kernels/test_special_values.py tests/transactions/test_simulation.py
	$(LONG) -m long tests/keras_front_end/test_guides.py
	$(LONG) --dist loadfile tests/kernels/xla tests/kernels/random/test_threefry.py
	$(LONG) --dist loadfile -m long tests/kernels/tokenizers tests/models/test_text_models.py \
		tests/models/test_forests.py tests/models/test_gpu_exports.py tests/kernels/recurrent/test_cudnn.py
	$(BIN)/python -m survey --again keras_examples/captcha_ocr keras_examples/pointnet keras_hub/llama keras_hub/t5

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

installs: .venv/uv
	$(BIN)/python scripts/check_installs.py $(OPTIONS)

benchmark: .venv/test
	$(BIN)/python -m tests.cluster.isolation $(BIN)/python -m benchmarks.network

traffic: .venv/test build/pretrained/exported
	$(BIN)/python -m benchmarks.traffic

survey: .venv/test build/tf221/ready build/surveyor/ready build/tf215/ready
	$(BIN)/python -m survey $(OPTIONS)

gpu: .venv/cuda
	$(BIN)/pytest --quiet -rs tests/devices
	$(BIN)/python benchmarks/gpu.py

h100: .venv/test build/h100/ready
	$(BIN)/python -m benchmarks.h100 $(OPTIONS)

# These are the parts of JAX's build for CUDA that compile. They are kept apart, or every process would load them.
build/h100/ready: constraints.txt | .venv/uv
	rm -rf build/h100
	$(INSTALL) --no-deps --target build/h100 $(foreach part,plugin pjrt,jax-cuda13-$(part)$(JAX_PIN)) \
		$(foreach part,cuda-nvcc nvvm nvjitlink cuda-runtime,'nvidia-$(part)==13.5.*')
	@touch $@

build/surveyor/ready: survey/requirements.txt survey/requirements-tf221.txt | .venv/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/surveyor
	$(BIN)/uv pip install --quiet --python build/surveyor --requirements $<
	@touch $@

build/tf215/ready: survey/requirements-tf215.txt | .venv/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/tf215
	$(BIN)/uv pip install --quiet --python build/tf215 --requirements $<
	@touch $@

build/pretrained/exported: benchmarks/traffic/export_pretrained.py benchmarks/traffic/requirements.txt | .venv/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/exporter
	$(BIN)/uv pip install --quiet --python build/exporter --requirements benchmarks/traffic/requirements.txt
	build/exporter/bin/python $< build/pretrained
	@touch $@

# tensorflow-text and ydf-tf are built for TensorFlow 2.21, so they cannot share .venv.
build/tf221/ready: survey/requirements-tf221.txt | .venv/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/tf221
	$(BIN)/uv pip install --quiet --python build/tf221 --requirements $<
	@touch $@

# The tests start this PostgreSQL themselves. Where there is no micromamba, those that need it skip.
build/postgres/ready:
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(CURDIR)/build/postgres --override-channels --channel conda-forge postgresql=18 && touch $@; fi

# Django's translations are the real text on which the tokenizers are compared.
build/text-corpus/ready: | .venv/uv
	$(INSTALL) --no-deps --target build/text-corpus django==5.2
	@touch $@

generate: .venv/test build/tf221/ready
	$(BIN)/python scripts/generate_protos.py
	$(BIN)/python scripts/generate_signatures.py
	build/tf221/bin/python scripts/generate_signatures.py --library tensorflow_text
	build/tf221/bin/python scripts/generate_signatures.py --library ydf_tf

# Pins are kept where they still fit; OPTIONS=--upgrade moves them.
constraints: .venv/uv
	$(BIN)/uv pip compile pyproject.toml --extra test --extra lint --python $(BIN)/python \
		--quiet --no-annotate --no-header --output-file constraints.txt $(OPTIONS)
	echo tensorflow-serving-api==2.21.0 >> constraints.txt

.venv/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fnmesh needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	@touch $@

.venv/fnmesh: .venv/uv pyproject.toml constraints.txt
	$(INSTALL) --editable .
	@touch $@

# Serving's client is installed without its dependencies, which are a second TensorFlow.
.venv/test: .venv/fnmesh
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps tensorflow-serving-api
	$(BIN)/python scripts/generate_protos.py --install-only
	@touch $@

.venv/cuda: .venv/fnmesh
	$(INSTALL) --editable '.[cuda]' pytest pytest-timeout
	@touch $@

.venv/lint: .venv/test
	$(INSTALL) --editable '.[lint]'
	@touch $@
