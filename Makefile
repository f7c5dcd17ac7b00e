# Each target makes .venv first, and installs again when pyproject.toml or constraints.txt changes.
PYTHON ?= python3
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
NEWEST_VENV ?= .venv-newest-torch
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable
# Unlike pip, it uses every core, and leaves out what is never imported here.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '[/\\](tests|rllib)[/\\]'
# The processes already fill the cores, so threads within each would only spin.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest tests --dist worksteal

.PHONY: help demo test test-slow test-newest-torch lint bench mutate quick-tests logged-lint

help:
	@echo "make demo       train across four worker processes on this machine"
	@echo "make test       run the linters, and the tests that are not marked slow"
	@echo "make test-slow  run the tests that are marked slow"
	@echo "make test-newest-torch  run the tests and the census of models on the newest torch that can be installed"
	@echo "make lint       run only the linters"
	@echo "make bench      run the benchmarks"
	@echo "make mutate     remove each check of the protocol in turn, and expect a test to fail"
	@echo "Pass options on as in: make bench ARGS=\"-k latency\""

demo: .venv/has-package
	$(BIN)/secagg-fl demo $(ARGS)

lint: .venv/has-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The linters run beside the tests. What they say comes last, so that the two do not mix.
test: .venv/has-tools
	@$(COMPILE) secagg_fl
	@$(MAKE) --no-print-directory --jobs 2 --keep-going logged-lint quick-tests; \
		status=$$?; cat .venv/lint.log; exit $$status

logged-lint:
	@$(MAKE) --no-print-directory lint >.venv/lint.log 2>&1

# More processes than two cores, since many tests wait for a timer or a disk.
quick-tests: .venv/has-tools
	$(PYTEST) --numprocesses 3 -m "not slow" $(ARGS)

test-slow: .venv/has-slow-tools
	@$(COMPILE) secagg_fl
	$(PYTEST) --numprocesses 2 -m slow $(ARGS)

# constraints.txt holds torch back, and a user's pip does not. The tracer, export and DP-SGD rest on its internals.
# torchvision is built for one release of torch, so the census of models runs here too.
test-newest-torch:
	test -e $(NEWEST_VENV)/$(SCRIPTS)/pip || $(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/$(SCRIPTS)/python -m pip install --quiet --no-compile --upgrade torch --editable ".[privacy]" \
		einops monai peft timm torchvision transformers pytest-benchmark \
		dp-accounting hypothesis psutil pytest pytest-asyncio pytest-timeout pytest-xdist
	@$(NEWEST_VENV)/$(SCRIPTS)/python -c 'import torch; print("torch", torch.__version__)'
	OMP_NUM_THREADS=1 $(NEWEST_VENV)/$(SCRIPTS)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow" \
		tests/model tests/privacy tests/training tests/coordinator/test_against_plain_pytorch.py \
		tests/coordinator/test_awkward_state.py tests/coordinator/test_models_as_written.py $(ARGS)
	OMP_NUM_THREADS=1 $(NEWEST_VENV)/$(SCRIPTS)/python -m pytest benchmarks/test_census.py $(ARGS)

mutate: .venv/has-tools
	$(BIN)/python -m tests.protocol.mutate $(ARGS)

bench: .venv/has-slow-tools
	$(BIN)/pytest benchmarks $(ARGS)

# pip comes last in a new environment, so one that was left half made is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed. Name one: make $(MAKECMDGOALS) PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@$(COMPILE) .venv || true
	@touch $@

.venv/has-tools: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@$(COMPILE) .venv || true
	@touch .venv/has-package $@

.venv/has-slow-tools: .venv/has-tools
	$(INSTALL) ".[dev-slow]"
	@$(COMPILE) .venv || true
	@touch $@
