PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt
PYTEST = PATH="$(CURDIR)/.tools/minio/bin:$$PATH:$(CURDIR)/.tools/redis/bin" $(BIN)/pytest

IN_PARALLEL := --numprocesses 2 --dist loadgroup

.PHONY: demo test test-integration test-cluster lint setup peers constraints

demo: .venv/.core
	$(BIN)/rollyard run cartpole

test: setup
	$(PYTEST) $(IN_PARALLEL) -m 'not integration and not slow' $(ARGS)

# Kills, faults, ranks and other back ends. The tests of pools are in test-cluster.
test-integration: setup
	$(PYTEST) $(IN_PARALLEL) -m 'integration and not slow' --ignore tests/pools $(ARGS)

# With TEST_CLUSTER_IMAGE, the cluster is your kubeconfig's. Without, a private one is started.
test-cluster: setup
ifdef TEST_CLUSTER_IMAGE
	$(PYTEST) $(IN_PARALLEL) -m 'not slow' tests/pools $(ARGS)
else
	.ci/with-cluster $(MAKE) test-cluster
endif

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without MinIO or Redis their tests skip, and say how to get them.
setup: .venv/.dev .tools/minio $(if $(shell command -v redis-server),,.tools/redis)

.tools/minio .tools/redis:
	@if command -v micromamba >/dev/null; then \
	  micromamba create --quiet --yes --prefix "$(CURDIR)/$@" \
	    --override-channels --channel conda-forge $(@F)-server; \
	fi

peers: .venv/.dev
	$(PYTHON) -m venv benchmarks/.peers
	benchmarks/.peers/bin/pip install --quiet --requirement benchmarks/peers/requirements.txt
	$(PYTHON) -m venv benchmarks/.sheeprl
	benchmarks/.sheeprl/bin/pip install --quiet --requirement benchmarks/peers/sheeprl.txt

# TensorFlow needs another h5py on Python 3.14, so that choice is left to it.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --all-extras --no-header --no-annotate --no-emit-package h5py \
	  pyproject.toml --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# pygame and pygame-ce install the same files, so the first has to go before the second comes.
.venv/.no-pygame: | $(BIN)/uv
	$(BIN)/uv pip uninstall --quiet --python .venv pygame pygame-ce
	@touch $@

.venv/.core: pyproject.toml constraints.txt | .venv/.no-pygame
	$(INSTALL) --editable .
	@touch $@

# Torch comes through pip, whose own settings may lead it to a small build for the CPU.
.venv/.dev: pyproject.toml constraints.txt | .venv/.no-pygame
	$(BIN)/pip install --quiet --constraint constraints.txt $$(grep '^torch==' constraints.txt)
	$(INSTALL) --editable '.[all,dev]'
	@touch .venv/.core $@
