PYTHON ?= python3
BIN := .venv/bin

.PHONY: install report notebooks test lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

report: install
	$(BIN)/normscope report gpt2 gpt2:ln-free --max-tokens 128 --out out/report

# Store every notebook's outputs, or some: make notebooks ONLY=notebooks/01-compare.ipynb
notebooks: install
	$(BIN)/python notebooks/execute.py $(ONLY)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
