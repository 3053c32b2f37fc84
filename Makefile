PYTHON ?= python3
BIN := .venv/bin

.PHONY: install browser report notebooks test lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Figures are exported through Chrome or Chromium. Without one, the tests that draw are skipped.
browser: install
	@$(BIN)/python -c 'from choreographer.browsers import Chromium; exit(not Chromium.find_browser(skip_local=False))' \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium >/dev/null; } \
	|| $(BIN)/kaleido_get_chrome \
	|| echo "No browser could be installed, so the tests that draw will be skipped." >&2

report: install
	$(BIN)/normscope report gpt2 gpt2:ln-free --max-tokens 128 --out out/report

# Store every notebook's outputs, or some: make notebooks ONLY=notebooks/01-compare.ipynb
notebooks: browser
	$(BIN)/python notebooks/execute.py $(ONLY)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint browser
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
