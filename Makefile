PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# For this environment only. The package itself takes any torch from 2.11 on.
TORCH := torch==2.13.0
FUZZ_SECONDS ?= 60
FUZZ_TARGETS := zip deflated pickle legacy safetensors index dcp paddle paddle-json paddle-protobuf

.PHONY: demo test lint bench fuzz mutate chaos

demo: $(VENV)/.base
	$(BIN)/shardload demo

test: $(VENV)/.with-test
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: $(VENV)/.with-fuzz
	for target in $(FUZZ_TARGETS); do \
		$(BIN)/python -m fuzz.parsers $$target -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

mutate: $(VENV)/.with-test
	$(BIN)/python -m fuzz.mutate $(ARGS)

chaos: $(VENV)/.with-test
	$(BIN)/python -m fuzz.chaos $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
