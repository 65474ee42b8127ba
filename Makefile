PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# For this environment only. The package itself takes any torch from 2.11 on.
TORCH := torch==2.13.0
DEEPSPEED := deepspeed==0.20.3
DEEPSPEED_VENV ?= $(VENV)-deepspeed
VLLM := vllm==0.35.0 xgrammar==0.2.9
VLLM_VENV ?= $(VENV)-vllm
# Test files that run at once. Many start a Ray or several ranks, so more than this gains little.
JOBS ?= 2
FUZZ_SECONDS ?= 60
FUZZ_TARGETS := zip deflated pickle legacy safetensors index dcp paddle paddle-json paddle-protobuf
FUZZ_TARGETS += dcp-rank-metadata dcp-data dcp-hf latest zero-model zero-optimizer ranks

.PHONY: demo test test-manual test-deepspeed test-vllm lint bench fuzz mutate chaos

demo: $(VENV)/.base
	$(BIN)/shardload demo

# Compiled first: where PYTHONDONTWRITEBYTECODE is set, each worker and rank would compile it anew.
PYTEST := $(BIN)/python -m compileall -q shardload && \
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile

test: $(VENV)/.with-test
	$(PYTEST) -m "not manual" $(ARGS)

test-manual: $(VENV)/.with-test
	$(PYTEST) -m manual $(ARGS)

test-deepspeed: $(DEEPSPEED_VENV)/.installed
	$(DEEPSPEED_VENV)/bin/python -m pytest hosts/deepspeed $(ARGS)

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest hosts/vllm $(ARGS)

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

# Apart, so that the other tests show that DeepSpeed is not needed. It borrows the main one's torch.
$(DEEPSPEED_VENV)/.installed: $(VENV)/.with-test
	$(BIN)/python -m venv $(DEEPSPEED_VENV)
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$(echo $(DEEPSPEED_VENV)/lib/python*/site-packages)/main.pth"
	DS_ACCELERATOR=cpu $(DEEPSPEED_VENV)/bin/python -m pip install --quiet $(TORCH) $(DEEPSPEED)
	touch $@

# Apart, since vLLM needs an older Transformers. It borrows the main one's torch too.
$(VLLM_VENV)/.installed: $(VENV)/.with-test hosts/vllm/requirements.txt
	$(BIN)/python -m venv $(VLLM_VENV)
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$(echo $(VLLM_VENV)/lib/python*/site-packages)/main.pth"
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-compile $(TORCH) -r hosts/vllm/requirements.txt
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-compile --no-deps $(VLLM)
	touch $@
