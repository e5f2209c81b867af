PYTHON ?= python3
OUT ?= runs/demo
BIN := .venv/bin

.PHONY: install demo test test-slow notebooks benchmark check-installs

install: .venv/installed

# torch goes first, so that nothing else pulls in another build of it.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) -c constraints.txt torch
	$(BIN)/pip install --quiet $(PIP_FLAGS) -c constraints.txt -e ".[adapters,benchmark,dev,inspect,judges,servers,training]"
	touch $@

demo: install
	$(BIN)/cotinterp run configs/demo.yaml --out $(OUT)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --check-every-call

notebooks: install
	$(BIN)/python experiments/notebooks.py $(NOTEBOOKS)

benchmark: install
	$(BIN)/python experiments/benchmark.py
	$(BIN)/python experiments/steered_benchmark.py

check-installs: install
	$(BIN)/python experiments/installs.py
