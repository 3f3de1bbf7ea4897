PYTHON ?= python3
COLAB_PYTHON ?= python3.13
BIN := .venv/bin
NBMAKE := $(BIN)/pytest --nbmake --nbmake-kernel=python3 --nbmake-timeout=1200
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: book test lint lint-workflows test-book test-download test-oldest test-package test-colab
.PHONY: test-speculators test-chapters test-lab test-marking test-foreign
.PHONY: lab sync wheel students marks address results public-prompts figures pdf

# Render the committed notebooks. With TARGET=name, execute them on that target first.
book: .venv/installed
ifdef TARGET
	DSPARK_TARGET=$(if $(wildcard $(TARGET)/config.json),$(abspath $(TARGET)),$(TARGET)) $(NBMAKE) --overwrite book
	$(BIN)/python -m tools.notebooks
	$(BIN)/python -m tools.static_forms
endif
	$(BIN)/jupyter-book build . --all -W --keep-going

# Print the whole book, with Chromium, which must be on the PATH.
pdf: book
	$(BIN)/python -m tools.pdf "$(or $(OUT),dist/dspark-mini.pdf)"

# Write every chart, diagram and table into the new folder OUT.
figures: .venv/installed
	$(BIN)/python -m tools.figures "$(or $(OUT),dist/figures)"

# Remake the recorded tables, on an idle machine. TABLES="speed load" picks some.
results: .venv/installed
	$(BIN)/python -m tools.record $(TABLES)
	$(BIN)/python -m tools.results

# Download the prompts that they are measured on, or take them from DeepSpec's folder FROM.
public-prompts: .venv/installed
	$(BIN)/python -m tools.public_prompts _build/public-prompts $(if $(FROM),"$(FROM)")

# Open the notebooks in JupyterLab. DIR=folder opens another folder, such as a handout.
lab: .venv/installed
	cd "$(or $(DIR),book)" && "$(CURDIR)/$(BIN)/jupyter" lab

# Everything that needs no network. The models are tiny, so two workers of one thread are fastest.
# The notebooks take longest, so they start first, and neither worker is left alone at the end.
test: lint
	rm -rf _build/test-home
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 DSPARK_TARGET=qwen3-mini DSPARK_HOME=$(CURDIR)/_build/test-home \
		$(NBMAKE) -n 2 --dist worksteal -q book tests

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Check the GitHub workflow. actionlint must be on the PATH.
lint-workflows:
	actionlint .github/workflows/*.yml

# Open the built pages in Chromium, which must be on the PATH.
test-book: book
	$(BIN)/pytest -q -m browser tests/test_pages.py

# Drive a chapter, the playground and Formgrader in a real JupyterLab, likewise.
test-lab: .venv/installed
	$(BIN)/pytest -q -m browser tests/test_jupyterlab.py

# Mark a made-up class with nbgrader.
test-marking: .venv/installed
	$(BIN)/pytest -q -n 2 -m marking tests/test_marking.py

# Compare with transformers on smollm2-135m, which is downloaded.
test-download: .venv/installed
	$(BIN)/pytest -q -m download

# Execute the chapters on the published book's target, without saving their outputs.
# NOTEBOOKS="a.ipynb b.ipynb" picks some.
test-chapters: .venv/installed
	OMP_NUM_THREADS=1 DSPARK_TARGET=smollm2-135m $(NBMAKE) -n 2 -q $(or $(NOTEBOOKS),book)

# Execute the chapters that load drafters with ones that we did not train.
test-foreign: .venv/installed
	rm -rf _build/foreign
	$(BIN)/python -m tools.foreign _build/foreign/drafters
	OMP_NUM_THREADS=1 DSPARK_TARGET=qwen3-mini DSPARK_HOME=$(CURDIR)/_build/foreign/home \
		DSPARK_DRAFTERS=$(CURDIR)/_build/foreign/drafters $(NBMAKE) -n 2 -q book --ignore-glob="*/0[123]_*"

# The target's tests again, on the oldest transformers that we accept.
test-oldest: .venv/installed
	$(BIN)/python -m pip install -q --upgrade --target _build/oldest "transformers==5.15.*" "huggingface_hub==1.27.*"
	PYTHONPATH=_build/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -q tests/test_target.py tests/test_tokenizer.py tests/test_lossless.py \
		-k "not sampl and not biased"

# Exchange drafters with vLLM's speculators, which needs an older transformers. It shares our torch.
test-speculators: .venv/installed
	$(BIN)/python -m pip install -q --upgrade --no-deps --no-compile --target _build/speculators \
		speculators==0.9.0 transformers==5.19.0 loguru==0.7.3
	PYTHONPATH=_build/speculators PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -q tests/against_speculators.py

# Install from a wheel and from a git URL, outside the checkout. Building needs the package index.
test-package: .venv/installed
	$(BIN)/pytest -q -m package

# Run the notebooks as Colab would, with its package versions. NOTEBOOKS="a.ipynb drive" picks some.
test-colab: wheel _build/colab/installed
	_build/colab/bin/python -m tools.colab dist/dspark_mini-*.whl $(NOTEBOOKS)

# Copy the setup cell and the library's definitions into the chapters, and the tables into the manual.
sync: .venv/installed
	$(BIN)/python -m tools.notebooks
	$(BIN)/python -m tools.results
	$(BIN)/python -m tools.questions
	$(BIN)/python -m tools.api

# The file to upload beside a notebook on Colab.
wheel: .venv/installed
	rm -f dist/dspark_mini-*.whl
	$(BIN)/python -m pip wheel -q --no-deps --wheel-dir dist .

# Write the build-it-yourself edition into the new folder OUT.
students: .venv/installed
	$(BIN)/python -m tools.students "$(or $(OUT),dist/students)"

# Run the students' code in SUBMISSIONS, and write OUT/marks.csv. CHAPTERS="1 2 3" picks some.
marks: .venv/installed
	$(if $(SUBMISSIONS),,$(error Say which folder to mark: make marks SUBMISSIONS=folder))
	$(BIN)/python -m tools.marking "$(SUBMISSIONS)" "$(or $(OUT),dist/marks)" \
		--chapters $(CHAPTERS) $(if $(LIMIT),--seconds $(LIMIT))

# Point the Colab buttons and the setup cells at URL, a GitHub repository, and its BRANCH.
address: .venv/installed
	$(BIN)/python -m tools.address "$(URL)" $(if $(BRANCH),--branch "$(BRANCH)")

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements.txt -e .
	touch $@

_build/colab/installed: tools/colab-requirements.txt
	$(COLAB_PYTHON) -m venv --clear _build/colab
	_build/colab/bin/python -m pip install -q --no-compile -r tools/colab-requirements.txt
	touch $@
