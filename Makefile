# Each target makes the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PIP = -m pip install --quiet --disable-pip-version-check
export TF_CPP_MIN_LOG_LEVEL ?= 2
# The tests start hundreds of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

# The newest Python that TensorFlow has a wheel for.
NEWEST := 3.14
NEWEST_PYTHON ?= $(shell python$(NEWEST) -c 'import sys; print(sys.executable)' 2> /dev/null || echo .tools-python/bin/python)
BAZEL_TESTS ?= //...
BAZEL = PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH="$$(echo "$(CURDIR)"/.venv/lib/python*/site-packages)" bazel
ON_GPUS = TF_FORCE_GPU_ALLOW_GROWTH=true .venv-gpu/bin/python
PROCESSES = 2
PYTEST = -m pytest -q -n $(PROCESSES) --dist loadscope $(TESTS)

.PHONY: demo test test-long test-all test-oldest test-newest test-gpu lint bazel bench docs

demo: .venv/installed
	@TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python examples/demo.py

# Many tests wait for processes of their own, so a third keeps two cores busy.
test: PROCESSES = 3
test: .venv/tf_keras
	$(BIN)/python $(PYTEST)

test-long: .venv/tf_keras
	TF_HOOKS_TEST_LONG=1 $(BIN)/python $(PYTEST)

test-all: .venv/tf_keras
	TF_HOOKS_TEST_ALL=1 $(BIN)/python $(PYTEST)

test-oldest: .venv-oldest/tf_keras
	.venv-oldest/bin/python $(PYTEST)

test-newest: .venv-newest/installed
	.venv-newest/bin/python $(PYTEST)

test-gpu:
	@nvidia-smi --list-gpus 2> /dev/null || { echo "There is no GPU here: nvidia-smi lists none. Nothing was tested."; exit 1; }
	$(MAKE) .venv-gpu/tf_keras
	@$(ON_GPUS) -c 'import sys, tensorflow as tf; sys.exit(0 if tf.config.list_physical_devices("GPU") else "TensorFlow sees no GPU. Nothing was tested.")'
	TF_HOOKS_TEST_ALL=1 $(ON_GPUS) -m pytest -q tests/conformance_test.py
	$(ON_GPUS) -m benchmarks.run $(or $(BENCHMARKS),steps guard large-guard memory xla frozen start)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bazel: .venv/tf_keras
	$(BAZEL) build $(BAZEL_FLAGS) //...
	$(BAZEL) test $(BAZEL_FLAGS) $(BAZEL_TESTS)
	cd examples/bazel_workspace && $(BAZEL) test $(BAZEL_FLAGS) //...

bench: .venv/tf_keras .venv-estimator/installed
	$(BIN)/python -m benchmarks.run --estimator-python .venv-estimator/bin/python $(BENCHMARKS)

# The pages link to the README and the examples, so those are copied beside them. A broken link is an error.
docs: .venv/docs
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md docs examples tools/site build/pages
	rm -f build/pages/examples/bazel_workspace/bazel-*
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
	@echo "Open build/site/index.html"

.venv/docs: .venv/installed
	$(BIN)/python $(PIP) --editable ".[docs]"
	touch $@

.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable ".[cpu,test,lint]"
	touch $@

# Their dependency on `tensorflow` would put a second TensorFlow over `tensorflow-cpu`.
# The newest Python goes without them, which shows that nothing else needs them.
%/tf_keras: %/installed
	$*/bin/python $(PIP) --no-deps tensorflow-recommenders \
	  "tf_keras==$$($*/bin/python -c 'import tensorflow as tf; print(tf.__version__.rpartition(".")[0])').*"
	touch $@

.venv-oldest/installed: setup.py
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python $(PIP) --editable ".[cpu,test]" "tensorflow-cpu==2.18.*" "keras==3.10.*"
	touch $@

.venv-gpu/installed: setup.py
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python $(PIP) --editable ".[gpu,test]"
	touch $@

.venv-newest/installed: setup.py | $(NEWEST_PYTHON)
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python $(PIP) --editable ".[cpu,test]"
	touch $@

.tools-python/bin/python:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools-python" --channel conda-forge python=$(NEWEST)

# The last TensorFlow with Estimator needs Python 3.11 or older.
.venv-estimator/installed:
	$(PYTHON) -m venv .venv-estimator
	.venv-estimator/bin/python $(PIP) tensorflow-cpu==2.15.1
	touch $@
