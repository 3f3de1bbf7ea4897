PYTHON ?= python3
BIN := .venv/bin
NBMAKE := $(BIN)/pytest --nbmake --nbmake-kernel=python3 --nbmake-timeout=1200
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: book test lint test-book test-download test-oldest sync

# Render the committed notebooks. With TARGET=name, execute them on that target first.
book: .venv/installed
ifdef TARGET
	DSPARK_TARGET=$(if $(wildcard $(TARGET)/config.json),$(abspath $(TARGET)),$(TARGET)) $(NBMAKE) --overwrite book
	$(BIN)/python -m tools.notebooks
endif
	$(BIN)/jupyter-book build . --all -W --keep-going

# Everything that needs no network. The models are tiny, so two workers of one thread are fastest.
test: lint
	rm -rf _build/test-home
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 DSPARK_TARGET=qwen3-mini DSPARK_HOME=$(CURDIR)/_build/test-home \
		$(NBMAKE) -n 2 -q tests book

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Open the built pages in Chromium, which must be on the PATH.
test-book: book
	$(BIN)/pytest -q -m browser

# Compare with transformers on smollm2-135m, which is downloaded.
test-download: .venv/installed
	$(BIN)/pytest -q -m download

# The target's tests again, on the oldest transformers that we accept.
test-oldest: .venv/installed
	$(BIN)/python -m pip install -q --upgrade --target _build/oldest "transformers==5.15.*" "huggingface_hub==1.27.*"
	PYTHONPATH=_build/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -q tests/test_target.py tests/test_lossless.py -k "not sampl and not biased"

# Copy the library's definitions into the chapters.
sync: .venv/installed
	$(BIN)/python -m tools.notebooks

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements.txt -e .
	touch $@
