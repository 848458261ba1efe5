VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
MINOR := -c 'import sys; print(sys.version_info[:2])'
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

.PHONY: install demo test test-floors lint

install: $(VENV)/.installed

demo: install
	$(BIN)/edgeprune demo

test: install
	$(PYTEST)

# The harness on its oldest Python, with the lowest version of each dependency that it allows.
test-floors: install
	$(BIN)/pytest -q -m installs --floors --no-skips $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null || { \
		echo "edgeprune needs Python $(VERSION), and '$(PYTHON)' is missing or older. Install it, as with" \
			"'pyenv install $(VERSION)' or 'uv python install $(VERSION)', or give its path: make PYTHON=PATH" >&2; exit 1; }
	@[ ! -e $(VENV)/pyvenv.cfg ] || [ "$$($(BIN)/python $(MINOR) 2>/dev/null)" = "$$($(PYTHON) $(MINOR))" ] || { \
		echo "$(VENV) was made by another Python than $(PYTHON). Delete it, or give another folder: make VENV=PATH" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_ARGS) --editable ".[dev]"
	touch $@
