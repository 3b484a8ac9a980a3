# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The supported nnU-Net version that pip did not resolve, to put in front of the environment's.
OVERLAY := $(abspath $(VENV))/other-nnunet
# One single-threaded worker per core. A file's tests stay together, since they share slow fixtures.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
NNUNET_TESTS := tests/trainers tests/planning tests/inference tests/stored tests/training/test_pool.py \
	tests/connected/test_pet.py
DEVICE_TESTS := tests/networks tests/losses tests/trainers tests/training tests/connected tests/rcte

.PHONY: demo test test-gpu acceptance

demo: $(VENV)/installed
	$(BIN)/lungext demo

test: $(VENV)/installed $(OVERLAY)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST)
	PYTHONPATH=$(OVERLAY) $(PYTEST) $(NNUNET_TESTS)

test-gpu: $(VENV)/installed
	LUNGEXT_TEST_DEVICE=cuda $(PYTEST) $(DEVICE_TESTS)

acceptance: $(VENV)/installed
	$(BIN)/pytest -m acceptance -s

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Without dependencies, since 2.9.2 asks for a batchgeneratorsv2 that some package mirrors lack, and runs on 0.3.6.
$(OVERLAY)/installed: $(VENV)/installed
	rm -rf $(OVERLAY)
	$(BIN)/pip install --quiet --no-deps --target $(OVERLAY) \
		nnunetv2==$$($(BIN)/pip show nnunetv2 | grep -q '^Version: 2\.9' && echo 2.8.1 || echo 2.9.2)
	touch $@
