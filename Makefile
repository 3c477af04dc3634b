MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for `shardline`, for pytest, for the soak or for the benchmark, depending on the target.
ARGS ?=
PYTHON ?= python3
# `cpu` takes torch's small CPU build, in place of the CUDA one.
TORCH ?= cuda
# `cpu` rehearses `make gpu-check` on a host without a GPU.
DEVICE ?= cuda

BIN := .venv/bin
UV := $(or $(shell command -v uv),.tools/uv/bin/uv)
# Some hosts forbid writing bytecode later, and without it a start takes several times as long.
UV_INSTALL := $(UV) pip install --python .venv --compile-bytecode --constraint requirements.lock \
	$(if $(filter cpu,$(TORCH)),--torch-backend cpu)
# Folders are listed too, so that deleting a file rebuilds the wheel. A bare `proto` would name the target.
SOURCES := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find launcher kernels proto/. python_shard/shardline -name __pycache__ -prune -o -print)
GENERATED := python_shard/shardline/proto
# The oldest Triton that we support brings another assembler, and emits other machine code.
OLDEST_TRITON := .tools/triton-3.6

.PHONY: run install dist lint quick test test-full soak bench gpu-bundle gpu-check gpu-compile proto flags lock toolchain

run: install
	exec $(BIN)/shardline --model-id '$(MODEL)' $(ARGS)

install: .venv/.shardline

# It needs no torch. The wheel's manylinux tag is the oldest that this host's glibc allows.
dist: | toolchain $(UV)
	rm -rf dist
	$(UV) tool run --python $(PYTHON) --constraints requirements.lock \
		maturin build --release --compatibility pypi --auditwheel check --out dist

lint: .venv/.test-$(TORCH)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=python_shard $(BIN)/lint-imports --no-cache
	scripts/lint-rust
	@sha256sum --check --quiet $(GENERATED)/sources.sha256 || { echo 'proto/ has changed: run `make proto`'; exit 1; }

# Most of a test's time is one thread importing torch, so two files run side by side.
PYTEST := UV='$(UV)' OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The inner loop: the Python tests that `ARGS` names, slow ones too, with no linter and no Rust test.
quick: install .venv/.test-$(TORCH)
	$(PYTEST) -m '$(if $(ARGS),not thorough,not slow and not thorough)' $(ARGS)

test: MARKS = not slow and not thorough
test: CARGO_ARGS = -- --skip ::slow_
test-full: MARKS = not thorough
test-full: $(OLDEST_TRITON)
test test-full: install lint
	cargo test --locked $(CARGO_ARGS)
	$(PYTEST) -m '$(MARKS)' $(ARGS)

soak: install .venv/.test-$(TORCH)
	PYTHONPATH=integration-tests $(BIN)/python -m soak $(if $(filter-out file,$(origin MODEL)),--model-id '$(MODEL)') $(ARGS)

bench: install .venv/.test-$(TORCH)
	$(BIN)/python benchmarks/speed.py $(ARGS)
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/hybrid_families.py
	$(BIN)/python benchmarks/sparse_attention.py
	$(BIN)/python benchmarks/promises.py
	$(BIN)/python benchmarks/request_costs.py
	$(BIN)/python benchmarks/caching_and_speculation.py
	$(BIN)/python benchmarks/waking.py
	$(BIN)/python benchmarks/drafts.py
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/fairness.py
	$(BIN)/python benchmarks/quantized.py
	$(BIN)/python benchmarks/long_context.py
	$(BIN)/python benchmarks/adapters.py
	$(BIN)/python benchmarks/images.py
	$(BIN)/python benchmarks/embeddings.py
	$(BIN)/python benchmarks/offload.py
	$(BIN)/python benchmarks/quantizer.py
	$(BIN)/python benchmarks/gpu_host.py

gpu-bundle: install .venv/.test-$(TORCH)
	rm -rf gpu-bundle
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest gpu-bundle --requirement scripts/gpu-bundle.txt
	cp dist/shardline-*.whl gpu-bundle

# A GPU host has no `.venv` or Rust, and brings its own torch.
gpu-check: $(and $(filter cpu,$(DEVICE)),$(shell command -v cargo),gpu-bundle)
	$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu_check.py --device $(DEVICE) $(ARGS)

gpu-compile: install .venv/.test-$(TORCH) $(OLDEST_TRITON)
	$(BIN)/python scripts/gpu_compile.py $(ARGS)
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/python scripts/gpu_compile.py $(ARGS)

$(OLDEST_TRITON): | .venv/.runtime-$(TORCH)
	$(UV) pip install --quiet --python .venv --no-deps --target $@ triton==3.6.0

# Generated code refuses a runtime older than its generator, so the generator is an old one.
PROTOC := $(UV) tool run --python $(PYTHON) --from grpcio-tools==1.62.3 --with 'setuptools<80' python -W ignore \
	-m grpc_tools.protoc -Ishardline/proto=proto --python_out=python_shard --pyi_out=python_shard
proto: | $(UV)
	$(PROTOC) shardline/proto/control.proto
	$(PROTOC) --grpc_python_out=python_shard shardline/proto/shard.proto shardline/proto/inference.proto
	sha256sum proto/*.proto > $(GENERATED)/sources.sha256

flags: install
	$(BIN)/shardline flag-reference > docs/flags.md

lock: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group build --group test --output-file requirements.lock

toolchain:
	@scripts/check-toolchain '$(PYTHON)'

.tools/uv/bin/uv: | toolchain
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

.venv/.runtime-$(TORCH): pyproject.toml requirements.lock | toolchain $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV_INSTALL) --requirement pyproject.toml --group build
	touch $@

# Tests, benchmarks and scripts all import the helpers in `testing/`.
.venv/.test-$(TORCH): .venv/.runtime-$(TORCH)
	$(UV_INSTALL) --group test
	echo '$(CURDIR)/testing' > "$$(echo .venv/lib/python3*/site-packages)/shardline-testing.pth"
	touch $@

# Tests run against the installed wheel, as users do. The stamp has the time at which its build began.
.venv/.shardline: .venv/.runtime-$(TORCH) $(SOURCES)
	touch $@.began
	rm -rf dist
	$(BIN)/maturin build --release --out dist
	$(UV) pip install --python .venv --no-deps --reinstall dist/shardline-*.whl
	$(BIN)/python -m compileall -q .venv/lib/python3*/site-packages/shardline
	mv $@.began $@
