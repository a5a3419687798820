PYTHON ?= python3
SLOW := slow
BIN := $(CURDIR)/.venv/bin
READY := .venv/.installed
export PATH := $(BIN):$(PATH)

# Quarto from the path if it is there; otherwise conda-forge's, through micromamba.
ifeq ($(shell command -v quarto),)
QUARTO := .quarto-env/bin/quarto
WITH_QUARTO := micromamba run -p "$(CURDIR)/.quarto-env"
endif

.PHONY: demo lab test test-all test-oldest check export docs bench gpu-check

demo: $(READY)  ## Train on the built-in digits, and print the scores
	"$(BIN)/dltoolkit" train classify --data digits --epochs 10

lab: $(READY)  ## Open the quickstart in JupyterLab
	"$(BIN)/jupyter" lab --ip=127.0.0.1 --allow-root nbs/tutorials/quickstart.ipynb

# As in a launched job: threads that spin for long are many times slower on a busy machine.
test test-all test-oldest: export GOMP_SPINCOUNT ?= 30000

test: $(READY)  ## Run the notebooks and the quicker tests
	"$(BIN)/nbdev-test" --n-workers 2
	"$(BIN)/pytest" -m "not slow"

test-all: test  ## Also the slow tests: accuracy targets, several machines, the wheel
	"$(BIN)/pytest" -m "$(SLOW)"

test-oldest:  ## Run the quicker tests with every requirement at its lower bound
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --editable ".[dev]" $$($(PYTHON) tools/oldest.py)
	.venv-oldest/bin/pytest -m "not slow" $(ARGS)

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
	$(WITH_QUARTO) "$(BIN)/nbdev-docs" --n-workers 1
	"$(BIN)/python" tools/check_site.py _docs

bench: $(READY)  ## Time dltoolkit beside its peers; ARGS="--help" lists the options
	"$(BIN)/python" -m pip install --quiet --editable ".[bench]"
	"$(BIN)/python" -m benchmarks.speed --json bench.json $(ARGS)

gpu-check:  ## Test and time the GPU path, with the packages that are there already
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs a CUDA GPU.')"
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) -m pytest -m gpu tests/test_gpu.py
	$(PYTHON) -m benchmarks.speed --device cuda --rounds 3 --json bench.json $(ARGS)

$(READY): settings.ini setup.py
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --upgrade pip
	"$(BIN)/python" -m pip install --editable ".[dev]"
	touch $@

.quarto-env/bin/quarto:
	@command -v micromamba >/dev/null || { echo "The docs need Quarto (https://quarto.org), or micromamba to install it." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/.quarto-env" --channel conda-forge quarto
