# Everything is installed into .venv, inside the checkout.
PYTHON ?= python3
# The tests share one build between Rust and Python. `make test PROFILE=release` tests the optimised one.
PROFILE ?= dev
# `make test FULL=1` has the C compiler optimise every test's kernels as it does a user's.
export SMALTI_TEST_FULL ?= $(FULL)

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
DEVELOP := VIRTUAL_ENV="$(CURDIR)/.venv" $(BIN)/maturin develop

.PHONY: demo test lint wheel

demo: .venv/has-demo
	$(DEVELOP) --release
	$(BIN)/python examples/matmul.py

# The binding has no Rust tests. Leaving it out would change the features of `syn`, and so build every crate twice.
test: .venv/has-test
	@command -v clang-22 >/dev/null || echo "To test the code for AMD GPUs too: apt install clang-22 lld-22 llvm-22"
	cargo test --workspace --profile $(PROFILE)
	$(DEVELOP) --profile $(PROFILE)
	$(BIN)/pytest -n auto --maxprocesses 8

lint: .venv/has-test
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

wheel: .venv/has-demo
	$(BIN)/maturin build --release --out dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: requirements-%.txt requirements-demo.txt | $(BIN)/python
	$(INSTALL) --requirement $<
	touch $@
