PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# For this environment only. The package itself takes any torch from 2.11 on.
TORCH := torch==2.13.0
OLDEST_TORCH := torch==2.11.0
OLDEST_VENV ?= $(VENV)-oldest
DEEPSPEED := deepspeed==0.20.3
DEEPSPEED_VENV ?= $(VENV)-deepspeed
VLLM := vllm==0.35.0 xgrammar==0.2.9
VLLM_VENV ?= $(VENV)-vllm
DIFFUSERS := diffusers==0.43.0 sentence-transformers==6.3.0
DIFFUSERS_VENV ?= $(VENV)-diffusers
# For `test-gpu`: the device, and the Python and platform of the machine that has it.
DEVICE ?= cuda
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
GPU_NEEDS := awscrt certifi fsspec numpy packaging psutil pyyaml rich zlib-ng
GPU_NEEDS += pytest pytest-timeout safetensors
# Test files that run at once. Many start a Ray or several ranks, so more than this gains little.
JOBS ?= 2
FUZZ_SECONDS ?= 60
FUZZ_TARGETS := zip deflated pickle legacy safetensors index dcp paddle paddle-json paddle-protobuf
FUZZ_TARGETS += dcp-rank-metadata dcp-data dcp-hf latest zero-model zero-optimizer ranks

.PHONY: demo test test-manual test-oldest test-deepspeed test-vllm test-diffusers test-gpu gpu-wheels
.PHONY: test-slow lint bench fuzz mutate chaos cache-chaos save-chaos save-layouts resume-chaos
.PHONY: train-chaos

demo: $(VENV)/.base
	$(BIN)/shardload demo

# Compiled first: where PYTHONDONTWRITEBYTECODE is set, each worker and rank would compile it anew.
PYTEST = $(1)/bin/python -m compileall -q shardload && \
	$(1)/bin/python -m pytest --numprocesses $(JOBS) --dist loadfile

test: $(VENV)/.with-test
	$(call PYTEST,$(VENV)) -m "not manual and not slow" $(ARGS)

test-slow: $(VENV)/.with-test
	$(call PYTEST,$(VENV)) -m slow $(ARGS)

test-manual: $(VENV)/.with-test
	$(call PYTEST,$(VENV)) -m manual $(ARGS)

test-oldest: $(OLDEST_VENV)/.installed
	$(call PYTEST,$(OLDEST_VENV)) -m "not manual" tests $(ARGS)
	OTHER_PYTHON=$(BIN)/python $(OLDEST_VENV)/bin/python -m pytest hosts/other_torch
	OTHER_PYTHON=$(OLDEST_VENV)/bin/python $(BIN)/python -m pytest hosts/other_torch

test-deepspeed: $(DEEPSPEED_VENV)/.installed
	$(DEEPSPEED_VENV)/bin/python -m pytest hosts/deepspeed $(ARGS)

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest hosts/vllm $(ARGS)

test-diffusers: $(DIFFUSERS_VENV)/.installed
	$(DIFFUSERS_VENV)/bin/python -m pytest hosts/diffusers $(ARGS)

# In the Python that is there, which needs only torch. It installs nothing.
test-gpu:
	PYTHON=$(PYTHON) DEVICE=$(DEVICE) tests/gpu/run $(ARGS)

# What `test-gpu` needs besides torch, to be copied to a machine that has no package index.
gpu-wheels:
	rm -rf .gpu-wheels
	$(PYTHON) -m pip download --quiet --dest .gpu-wheels --only-binary :all: \
		--python-version $(GPU_PYTHON) --platform manylinux_2_28_$(GPU_ARCH) \
		--platform manylinux2014_$(GPU_ARCH) $(GPU_NEEDS)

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

train-chaos: $(VENV)/.with-test
	$(BIN)/python -m fuzz.ray_train $(ARGS)

save-layouts: $(VENV)/.with-test
	$(BIN)/python -m fuzz.save_layouts $(ARGS)

save-chaos: $(VENV)/.with-test
	$(BIN)/python -m fuzz.saves $(ARGS)

resume-chaos: $(VENV)/.with-test
	$(BIN)/python -m fuzz.resume $(ARGS)

cache-chaos: $(VENV)/.with-test
	$(BIN)/python -m fuzz.cache $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@

# An environment that borrows from the main one whatever it does not hold itself.
define BORROWING_VENV
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$(echo $(@D)/lib/python*/site-packages)/main.pth"
endef

$(OLDEST_VENV)/.installed: $(VENV)/.with-test
	$(BORROWING_VENV)
	$(@D)/bin/python -m pip install --quiet $(OLDEST_TORCH)
	touch $@

# Apart, so that the other tests show that DeepSpeed is not needed.
$(DEEPSPEED_VENV)/.installed: $(VENV)/.with-test
	$(BORROWING_VENV)
	DS_ACCELERATOR=cpu $(@D)/bin/python -m pip install --quiet $(TORCH) $(DEEPSPEED)
	touch $@

# Apart, since only the recipes use them.
$(DIFFUSERS_VENV)/.installed: $(VENV)/.with-test
	$(BORROWING_VENV)
	$(@D)/bin/python -m pip install --quiet --no-compile $(TORCH) $(DIFFUSERS)
	touch $@

# Apart, since vLLM needs an older Transformers.
$(VLLM_VENV)/.installed: $(VENV)/.with-test hosts/vllm/requirements.txt
	$(BORROWING_VENV)
	$(@D)/bin/python -m pip install --quiet --no-compile $(TORCH) -r hosts/vllm/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps $(VLLM)
	touch $@
