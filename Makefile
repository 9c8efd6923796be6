# Each target sets up what it needs, in a virtual environment inside the checkout.
PYTHON ?= python3
PROTO_PYTHON ?= python3.11
export JAX_PLATFORMS = cpu
export AWS_EC2_METADATA_DISABLED = true
# The tests start many interpreters, each of which would otherwise compile torch or TensorFlow anew.
unexport PYTHONDONTWRITEBYTECODE

LIGHT = .venv/bin
PEERS = .venv-peers/bin
PROTO = .venv-proto/bin
FLOORS = .venv-floors/bin
WINDOWS = $(CURDIR)/.venv-windows
PYTEST = -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
PIP = -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-interop test-gpu test-install test-floors test-windows lint proto check-proto fuzz bench

demo: $(LIGHT)/.ready
	$(LIGHT)/python examples/train_digits.py

test: $(LIGHT)/.ready
	$(LIGHT)/python $(PYTEST)

# Many of these wait for servers and other processes, so even two cores get three workers.
test-interop: $(PEERS)/.ready
	$(PEERS)/python $(PYTEST) --numprocesses 3 tests/interop

# The driver is asked first, so that a machine without a GPU installs nothing.
test-gpu:
	@if nvidia-smi --list-gpus 2>/dev/null | grep -q GPU; then $(MAKE) on-the-gpu; \
	else echo "SKIPPED: nvidia-smi finds no GPU, so nothing was run on CUDA or NCCL."; fi

.PHONY: on-the-gpu
on-the-gpu: $(PEERS)/.ready
	$(PEERS)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"There is a GPU, but torch {torch.__version__} cannot use it.")'
	$(PEERS)/python -m pytest -q -m gpu tests/interop/adapters/test_devices.py tests/interop/adapters/test_torch_state.py

test-install: $(LIGHT)/.ready
	$(LIGHT)/python -m tests.install_check

# The oldest versions that pyproject.toml allows. jax needs numpy 2, so it goes in front of the peers.
test-floors: $(FLOORS)/.ready $(PEERS)/.ready
	$(FLOORS)/python $(PYTEST) tests/api tests/trackable tests/analysis tests/test_docs.py
	$(FLOORS)/python -m tests.torch_floor
	$(PEERS)/python $(PIP) --no-deps --upgrade --target build/old-jax jax==0.10.1 jaxlib==0.10.1
	PYTHONPATH=$(CURDIR)/build/old-jax $(PEERS)/python $(PYTEST) tests/interop/adapters/test_jax.py

# Wine's own C library lacks calls that numpy needs, and its WMI crashes Python's `platform`.
# Its mount manager makes each `stat` twice as slow.
# Python cannot start under Wine with a file as a standard stream, so all three are pipes.
WINE = WINEPREFIX=$(WINDOWS)/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;wbemprox,mountmgr.sys,mscoree,mshtml='
test-windows: SHELL = bash
test-windows:
	@command -v wine >/dev/null || { echo "This needs the program wine. On Debian: apt-get install wine wine64"; exit 1; }
	@$(MAKE) --no-print-directory $(WINDOWS)/.ready
	set -o pipefail; true | $(WINE) WINEPATH='Z:$(WINDOWS)/python/Library/bin' PYTHONPATH='Z:$(WINDOWS)/packages' \
		CHECKPOINT_QUICK=1 CHECKPOINT_SEEDS=3 wine $(WINDOWS)/python/python.exe $(PYTEST) --color=no $(TESTS) 2>&1 | cat

lint: $(PEERS)/.ready
	$(PEERS)/ruff check .
	$(PEERS)/ruff format --check .
	$(PEERS)/mypy
	$(PEERS)/lint-imports

# This compiler's output loads on old and new protobuf runtimes; a current one's does not.
PROTO_OUT = .
proto: $(PROTO)/.ready
	$(PROTO)/python -m grpc_tools.protoc -Iproto --python_out=$(PROTO_OUT) --pyi_out=$(PROTO_OUT) proto/checkpoint/_proto/*.proto

check-proto:
	rm -rf build/proto && mkdir -p build/proto
	$(MAKE) proto PROTO_OUT=build/proto
	diff -r -x __init__.py -x __pycache__ build/proto/checkpoint/_proto checkpoint/_proto

bench: $(PEERS)/.ready
	$(PEERS)/python $(PIP) matplotlib
	$(PEERS)/python -m benchmarks $(BENCH)

FUZZ_SECONDS = 600
fuzz: $(LIGHT)/.ready
	$(LIGHT)/python $(PIP) atheris
	for target in $$($(LIGHT)/python -m tests.fuzz); do $(LIGHT)/python -m tests.fuzz $$target $(FUZZ_SECONDS) || exit; done

$(LIGHT)/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(LIGHT)/python $(PIP) -e ".[test]"
	touch $@

# tf-keras would bring a second TensorFlow with it.
$(PEERS)/.ready: pyproject.toml tests/interop/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/python $(PIP) --no-compile -e ".[test,lint]" -r tests/interop/requirements.txt
	$(PEERS)/python $(PIP) --no-compile --no-deps tf-keras==2.21.0
	touch $@

# conda-forge has a build of this torch that needs no CUDA.
$(FLOORS)/.ready: pyproject.toml
	micromamba create -q -y -p $(CURDIR)/.venv-floors -c conda-forge python=3.11 pip pytorch-cpu=2.7.1 numpy=1.26
	$(FLOORS)/python $(PIP) -e ".[test]" "numpy==1.26.*" safetensors torchdata
	touch $@

# Later versions of cramjam and hypothesis are built with a Rust whose programs Wine 8 cannot load.
# pip chooses dependencies for this machine, and so would leave out colorama. The tests import the
# checkout, so its installed copy goes.
$(WINDOWS)/.ready: pyproject.toml
	rm -rf $(WINDOWS)
	micromamba create -q -y -p $(WINDOWS)/python -c conda-forge --platform win-64 python=3.12
	$(PYTHON) -m venv $(WINDOWS)/pip
	$(WINDOWS)/pip/bin/python $(PIP) --no-compile --platform win_amd64 --python-version 3.12 --only-binary :all: \
		--target $(WINDOWS)/packages ".[test]" colorama cramjam==2.8.3 "hypothesis<6.150"
	rm -r $(WINDOWS)/packages/checkpoint $(WINDOWS)/packages/trackable
	$(WINE) winecfg -v win10
	touch $@

$(PROTO)/.ready:
	$(PROTO_PYTHON) -m venv .venv-proto
	$(PROTO)/python $(PIP) --only-binary :all: grpcio-tools==1.49.1 "setuptools<80"
	touch $@
