PYTHON ?= python3
BIN := .venv/bin

# These files start first, so that no worker begins one at the end of the run. By default xdist sorts by test count.
# pytest drops an argument that is inside another, so the remaining files are listed instead of their directory.
SLOW_TEST_FILES := tests/distributed/test_ranks.py tests/inverse_hessian/test_inverse_hessian.py \
	tests/training/test_compiled.py tests/training/test_worker_signals.py tests/paper/test_mnist.py \
	tests/contract/test_stateful.py
OTHER_TEST_FILES := $(filter-out $(SLOW_TEST_FILES),$(sort $(shell find tests -name 'test_*.py')))

.PHONY: levy check benchmark

levy: .venv/installed
	$(BIN)/secant reproduce levy --quick

check: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder \
		$(SLOW_TEST_FILES) $(OTHER_TEST_FILES)

# make benchmark DATA=data_directory; docs/benchmarks.md lists the files that it needs.
benchmark: .venv/installed
	$(BIN)/pip install --quiet --group peers
	$(BIN)/pip install --quiet --no-deps --group peers-without-dependencies
	$(BIN)/python -m benchmarks.full_batch.race --data "$(DATA)"

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --editable ".[paper]"
	touch $@
