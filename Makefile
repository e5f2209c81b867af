PYTHON ?= python3
OUT ?= runs/demo
BIN := .venv/bin

.PHONY: install demo test notebooks benchmark check-installs

install: .venv/installed

# torch goes first, so that nothing else pulls in another build of it.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[adapters,benchmark,dev,inspect,judges,training]"
	touch $@

demo: install
	$(BIN)/cotinterp run configs/demo.yaml --out $(OUT)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile

notebooks: install
	$(BIN)/python experiments/notebooks.py $(NOTEBOOKS)

benchmark: install
	$(BIN)/python experiments/benchmark.py

check-installs: install
	$(BIN)/python experiments/installs.py
