PYTHON ?= python3
# Each worker has one compute thread and takes about 2 GB.
WORKERS ?= 2
BIN := $(CURDIR)/.venv/bin
READY := .venv/.installed
export PATH := $(BIN):$(PATH)

# Quarto from the path if it is there; otherwise conda-forge's, through micromamba.
ifeq ($(shell command -v quarto),)
QUARTO := .quarto-env/bin/quarto
WITH_QUARTO := micromamba run -p "$(CURDIR)/.quarto-env"
endif

.PHONY: demo lab test test-notebooks test-quick test-slow test-all test-oldest test-colab check export docs bench gpu-check

demo: $(BIN)/dltoolkit  ## Train on the built-in digits, and print the scores
	"$(BIN)/dltoolkit" train classify --data digits --epochs 10

lab: $(BIN)/dltoolkit  ## Open the quickstart in JupyterLab
	test -x "$(BIN)/jupyter-lab" || "$(BIN)/python" -m pip install jupyterlab
	"$(BIN)/jupyter" lab --ip=127.0.0.1 --allow-root nbs/tutorials/quickstart.ipynb

# Notebooks fill the cache as any user's code does, so they get one that is thrown away.
OWN_CACHE := cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && DLTOOLKIT_CACHE="$$cache"

# These compare bits, and start more processes than a machine has GPUs. `gpu-check` tests those.
test test-slow test-oldest test-colab: export CUDA_VISIBLE_DEVICES =

test: $(READY)  ## Run the notebooks and the quicker tests
	$(MAKE) --jobs 2 --no-print-directory test-notebooks test-quick

# They fill the moments in which a test waits.
test-notebooks:
	$(OWN_CACHE) OMP_NUM_THREADS=1 nice "$(BIN)/nbdev-test" --n-workers $(WORKERS)

test-quick:
	"$(BIN)/pytest" -n $(WORKERS) -m "not slow"

test-slow: $(READY)  ## Run the slow tests: accuracy targets, several machines, the wheel
	"$(BIN)/pytest" -n $(WORKERS) -m slow

test-all: test test-slow  ## Run both

test-oldest: PYTHON = python3.11
test-oldest:  ## Run the quicker tests with Python and every requirement at their lower bounds
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --editable ".[dev]" $$($(PYTHON) tools/oldest.py)
	.venv-oldest/bin/pytest -n $(WORKERS) -m "not slow" $(ARGS)

COLAB := "torch==2.11.*" timm==1.0.30 psutil==5.9.5 ipywidgets==7.7.1 ipython==7.34.0 traitlets==5.7.1
test-colab: PYTHON = python3.13
test-colab:  ## Run the quicker tests at Colab's versions
	$(PYTHON) -m venv .venv-colab
	.venv-colab/bin/pip install --editable ".[dev]" $(COLAB)
	.venv-colab/bin/pytest -n $(WORKERS) -m "not slow" $(ARGS)

check: $(READY)  ## Check the export, style, types and import layers
	"$(BIN)/python" tools/check_export.py
	"$(BIN)/python" tools/readme.py --check
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

export: $(READY)  ## Format and clean the notebooks, and export them to dltoolkit/
	"$(BIN)/ruff" format
	"$(BIN)/nbdev-clean"
	"$(BIN)/nbdev-export"
	"$(BIN)/python" tools/readme.py

# With more workers, Quarto compiles the theme again for every page.
docs: $(READY) $(QUARTO)  ## Render the site into _docs/
	$(OWN_CACHE) $(WITH_QUARTO) "$(BIN)/nbdev-docs" --n-workers 1
	"$(BIN)/python" tools/check_site.py _docs

bench: $(READY)  ## Time dltoolkit beside its peers; ARGS="--help" lists the options
	"$(BIN)/python" -m pip install --quiet --editable ".[bench]"
	"$(BIN)/python" -m benchmarks.operations
	"$(BIN)/python" -m benchmarks.launching
	"$(BIN)/python" -m benchmarks.speed --json bench.json $(ARGS)

gpu-check: export HF_HUB_OFFLINE = 1
gpu-check:  ## Time and test the GPU path within ten minutes, with the packages that are there already
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs a CUDA GPU.')"
	$(PYTHON) -m benchmarks.speed --device cuda --rounds 3 --minutes 3 --json bench.json $(ARGS)
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" timeout 360 $(PYTHON) -m pytest -n 5 --dist loadgroup -m gpu tests/training/test_gpu.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --upgrade pip

# The library alone, without the development tools.
$(BIN)/dltoolkit: settings.ini setup.py | $(BIN)/pip
	"$(BIN)/python" -m pip install --editable .

$(READY): settings.ini setup.py | $(BIN)/pip
	"$(BIN)/python" -m pip install --editable ".[dev]"
	touch $@

.quarto-env/bin/quarto:
	@command -v micromamba >/dev/null || { echo "The docs need Quarto (https://quarto.org), or micromamba to install it." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/.quarto-env" --channel conda-forge quarto
