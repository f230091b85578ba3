PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Most of the tests' time is single-threaded tracing, so two processes of one thread each are the quickest.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

.PHONY: export test test-slow lint

# The main job. ARGS adds options: make export ARGS="--data EORSSD"
export: .venv/.installed
	$(BIN)/edgesod export --model pcfnet --precision int8 $(ARGS)

test: .venv/.installed-dev
	$(PYTEST) --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev,qat,rtx]"
	touch $@ .venv/.installed
