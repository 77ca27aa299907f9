PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Without bytecode, every pytest process would rewrite all the tests and its plugins again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-user test-large test-vm test-model test-cluster test-interop test-clients test-page \
	test-install test-newest test-lowest test-projects bench soak wasm

demo: $(READY)
	$(BIN)/mur-mcp demo

test: $(READY)
	$(BIN)/pytest -n 4 --dist worksteal --preloaded

# Root passes every check of permissions, and users are not root.
test-user: $(READY)
	$(BIN)/python tests/support/as_user.py $(BIN)/python -m pytest -p no:cacheprovider -n 4 --dist worksteal \
		--preloaded --needs-met

# One at a time, since one of them holds a call to a second.
test-large: $(READY)
	$(BIN)/pytest -m large

lint: .venv/.ray
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

test-vm: $(READY)
	tests/vm/run.sh

test-model: $(READY)
	tests/model/run.sh

test-cluster: .venv/.ray
	$(BIN)/pytest -m cluster tests/cluster

test-interop: $(READY)
	tests/interop/run.sh

test-install: $(READY)
	tests/install/run.sh tests/install/test_installers.py

test-newest test-lowest: $(READY)
	tests/install/run.sh tests/install/test_resolutions.py -k $(@:test-%=%)

test-projects: $(READY)
	tests/projects/run.sh

test-clients: $(READY)
	tests/clients/run.sh tests/clients -n 2

test-page: $(READY)
	tests/page/run.sh

bench: .venv/.ray
	$(BIN)/python -m bench

soak: $(READY)
	$(BIN)/pytest -m soak -n 2 tests/workspace
	$(BIN)/python -m bench.soak $(SOAK)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

.venv/.ray: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[ray]'
	touch $@

wasm: $(READY)
	$(BIN)/python -c "import sys, wasmtime; sys.stdout.buffer.write(wasmtime.wat2wasm(sys.stdin.read()))" \
		< capsules/wordcount/capsule.wat > capsules/wordcount/capsule.wasm
