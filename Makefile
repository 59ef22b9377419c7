# Each target makes its own virtual environment, and installs what it needs there.
# Pass arguments with ARGS, as in: make run ARGS="--weights model.safetensors"

PYTHON ?= python3
# The driver's major CUDA version. It is empty where there is no GPU.
CUDA := $(shell $(PYTHON) tools/cuda_version.py)
ifeq ($(CUDA),12)
  EXTRAS := cu12,
  CUPY := 'cupy-cuda12x>=14'
  JAX := 'jax[cuda12]'
  # The default build of torch is for CUDA 13, and so conflicts with the extra.
  HINT_test := torch for CUDA 12 is on PyTorch's own index; name its cu126 one in PIP_EXTRA_INDEX_URL
  HINT_bench := $(HINT_test)
else ifneq ($(filter-out 10 11,$(CUDA)),)
  EXTRAS := cupy,
  JAX := 'jax[cuda13]'
endif

INSTALL_run := '.[$(EXTRAS)safetensors]' $(CUPY)
INSTALL_test := '.[$(EXTRAS)test]' $(CUPY) $(JAX)
INSTALL_newest := '.[$(EXTRAS)transformers]' accelerate compressed-tensors peft pytest pytest-xdist torchao
INSTALL_lint := '.[lint]'
INSTALL_bench := '.[$(EXTRAS)bench]' $(CUPY)

.PHONY: run test test-newest test-vllm variants sanitize lint bench

run: .venv-run/installed$(CUDA)
	.venv-run/bin/python examples/ffn_block.py $(ARGS)

test: .venv-test/installed$(CUDA)
	.venv-test/bin/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

# `make test` pins torch. This takes the one that a new install gets, which is several GB.
test-newest: .venv-newest/installed$(CUDA)
	.venv-newest/bin/python -m pip install --quiet --disable-pip-version-check --upgrade torch transformers
	.venv-newest/bin/python -m pytest -q -n auto --maxprocesses 8 tests/torch tests/compat $(ARGS)

test-vllm: .venv-test/vllm/ready
	PYTHONPATH=$(CURDIR)/.venv-test/vllm .venv-test/bin/python -m pytest -q tests/vllm $(ARGS)

# A folder of its own keeps vLLM from the other tests.
.venv-test/vllm/ready: tests/vllm/requirements.txt .venv-test/installed$(CUDA)
	rm -rf $(@D)
	.venv-test/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --target $(@D) -r $<
	touch $@

# `make test` compiles a sample of the default kernels. This compiles and checks them all, for every architecture.
variants: .venv-test/installed$(CUDA)
	.venv-test/bin/python -m pytest -q -n auto tests/contract/test_variants.py --all-variants $(ARGS)

# It needs a GPU, and compute-sanitizer from the CUDA toolkit.
sanitize: .venv-test/installed$(CUDA)
	.venv-test/bin/python -m tests.sanitize $(ARGS)

lint: .venv-lint/installed$(CUDA)
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/clang-format --dry-run --Werror $(shell find * -name '*.cu' -o -name '*.cuh' | grep -v '^build/')

# It writes under build/bench. `python -m tools.bench.report build/bench/results.jsonl` then updates the docs.
bench: .venv-bench/installed$(CUDA)
	mkdir -p build/bench && rm -f build/bench/results.jsonl
	.venv-bench/bin/python -m tools.bench.measure $(if $(wildcard .peers),--peers .peers) \
	  --out build/bench/results.jsonl $(ARGS)
	.venv-bench/bin/python -m tools.bench.report build/bench/results.jsonl --page build/bench/performance.md

# pip removes nothing, so an environment that was made for another driver starts afresh.
.venv-%/installed$(CUDA): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("nvkern needs Python 3.11 or later; try: make $* PYTHON=python3.12")'
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) .venv-$*
	.venv-$*/bin/python -m pip install --quiet --disable-pip-version-check -e $(INSTALL_$*) \
	  $(if $(HINT_$*),|| { echo "$(HINT_$*)" >&2; exit 1; })
	touch $@
