PYTHON ?= python3
BIN := .venv/bin

.PHONY: export test test-slow lint

# The main job. ARGS adds options: make export ARGS="--data EORSSD"
export: .venv/.installed
	$(BIN)/edgesod export --model pcfnet --precision int8 $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow $(ARGS)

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
	$(BIN)/pip install -e ".[dev,rtx]"
	touch $@ .venv/.installed
