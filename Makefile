# Each target sets up what it needs in $(VENV). The two GPU targets download nothing: they use $(PYTHON) as it is.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
LOWEST := $(VENV)/lowest
EXTRAS := parquet xlsx datasets hf qlora seq2seq math vision onnx deepspeed tensorboard mlflow wandb
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder
INSTALL ?= $(BIN)/pip install

.PHONY: demo test test-all test-lowest lint format reference bench bench-modelled test-gpu bench-gpu test-horovod

demo: $(VENV)/.base
	$(BIN)/truestep demo

# The GPU tests run on a simulated GPU, which needs processes of its own.
test test-all: $(VENV)/.dev $(VENV)/.triton
	$(PYTEST) -m "not gpu and not horovod" $(if $(filter test-all,$@),--all)
	$(PYTEST) -m gpu -rs $(if $(filter test-all,$@),--all)

# In an environment of its own, with the lowest version that pyproject.toml allows of each library that users install.
test-lowest: $(VENV)/.torch
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct pyproject.toml \
		$(addprefix --extra ,$(EXTRAS)) > $(LOWEST)/versions.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/versions.txt --editable ".[dev]"
	PATH=$(abspath $(LOWEST))/bin:$$PATH $(subst $(BIN),$(LOWEST)/bin,$(PYTEST)) -m "not gpu and not horovod"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

reference: $(VENV)/.base
	$(BIN)/python docs/generate.py

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/search.py speed
	$(BIN)/python benchmarks/rewards.py
	$(BIN)/python benchmarks/pictures.py speed
	$(BIN)/python benchmarks/exactness.py

bench-modelled: $(VENV)/.bench
	$(BIN)/python benchmarks/gpu.py --modelled
	$(BIN)/python benchmarks/long_rows.py

test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no CUDA device')"
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest -q -m gpu --real-gpu

bench-gpu:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) benchmarks/gpu.py

test-horovod: $(VENV)/.dev
	. $(BIN)/activate && sh tests/parallel/build_horovod.sh $(VENV)/horovod
	PYTHONPATH=$(abspath $(VENV))/horovod $(BIN)/pytest -q -m horovod

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

# In a folder apart, since other libraries act as if there were a GPU when they find Triton. It exists for Linux alone.
$(VENV)/.triton: $(VENV)/.torch
	$(INSTALL) --quiet --upgrade --target $(VENV)/triton "triton==3.7.1; sys_platform == 'linux'"
	touch $@

$(VENV)/.base: $(VENV)/.torch pyproject.toml
	$(INSTALL) --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(INSTALL) --quiet --editable ".[$*]"
	touch $@
