PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install browser tex report lab docs notebooks lint quick test test-published test-lowest

install: .venv/with-dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Each target installs only what it needs: the package alone, or with one of its extras.
.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@ .venv/installed $(if $(filter dev,$*),.venv/with-docs)

# Figures are exported through Chrome or Chromium. Without one, the tests that draw are skipped.
browser: install
	@$(BIN)/python -c 'from choreographer.browsers import Chromium; exit(not Chromium.find_browser(skip_local=False))' \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium fonts-liberation >/dev/null; } \
	|| $(BIN)/kaleido_get_chrome \
	|| echo "No browser could be installed, so the tests that draw will be skipped." >&2

# One test compiles the LaTeX tables, and is skipped without a TeX. It follows `browser`, as apt does one job at a time.
tex: browser
	@kpsewhich booktabs.sty >/dev/null 2>&1 \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq \
		&& apt-get install -y -qq --no-install-recommends texlive-latex-recommended >/dev/null; } \
	|| echo "No TeX was found or installed, so the test that compiles tables will be skipped." >&2

report: .venv/installed
	$(BIN)/normscope report gpt2 gpt2:ln-free --max-tokens 128 --out out/report

lab: .venv/with-lab
	$(BIN)/jupyter lab notebooks

# The manual as a site, in out/manual. A broken link is an error.
docs: .venv/with-docs
	PATH="$(CURDIR)/$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

# Store every notebook's outputs, or some: make notebooks ONLY=notebooks/01-compare.ipynb
notebooks: browser
	$(BIN)/python notebooks/execute.py $(ONLY)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: install
	HF_HUB_OFFLINE=1 $(PYTEST) -m 'not slow'

test: install
	$(MAKE) --jobs 2 tex lint docs
	$(PYTEST)

# The LN-free paper's figures on its own checkpoints, which are 1 GB. If a download fails, this says so.
test-published: install
	$(BIN)/pytest -rs tests/analyses/reproduce/test_published_weights.py

# The same tests on the lowest versions that pyproject.toml admits, in an environment of their own.
.venv/lowest/installed: pyproject.toml constraints-lowest.txt
	$(PYTHON) -m venv .venv/lowest
	.venv/lowest/bin/pip install --quiet --constraint constraints-lowest.txt --editable '.[dev]'
	touch $@

test-lowest: .venv/lowest/installed
	$(subst $(BIN),.venv/lowest/bin,$(PYTEST))
