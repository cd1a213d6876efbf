# Everything is installed into .venv, inside the checkout.
PYTHON ?= python3
# The tests share one build between Rust and Python. `make test PROFILE=release` tests the optimised one.
PROFILE ?= dev

BIN := .venv/bin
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
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement $<
	touch $@
