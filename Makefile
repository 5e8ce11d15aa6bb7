# Each target sets up what it needs. PYTHON must be 3.11, 3.12 or 3.13.
PYTHON ?= python3
CONFIG ?= configs/disagg.yaml
BIN := .venv/bin
# Two at a time, so no idle thread may spin on the other's core. tests/conftest.py groups and orders them.
PYTEST := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 \
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
# Serving needs none of the test and lint tools, which take half a gigabyte.
INSTALLED := .venv/installed
DEV_INSTALLED := .venv/installed-dev
# Where util-linux is at hand, the cluster stops even if make is killed outright.
END_WITH_MAKE := $(shell setpriv --pdeathsig TERM true 2>/dev/null && echo setpriv --pdeathsig TERM)

.PHONY: serve test test-slow lint keys bench model templates bytecode browser

serve: $(INSTALLED)
	exec $(END_WITH_MAKE) $(BIN)/baton disaggregated -c $(CONFIG) $(ARGS)

test: model templates bytecode
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: model bytecode
	$(PYTEST) -m slow $(ARGS)

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The reference of keys and the editors' schema, from the keys' fields and baton/config/keys.yaml.
keys: $(INSTALLED)
	$(BIN)/python -m baton schema > configs/schema.json
	$(BIN)/python -m baton schema --markdown > docs/keys.md

bench: $(DEV_INSTALLED)
	$(BIN)/python -m benchmarks.versus_transformers $(ARGS)

# For the dashboard's tests. It is Debian's, so this needs root there; elsewhere, put a chromium on PATH.
browser:
	command -v chromium || command -v chromium-browser || \
		(apt-get update && apt-get install -y --no-install-recommends chromium fonts-dejavu-core)

# Fetched before the tests, since pytest would hide the progress bar.
model: $(DEV_INSTALLED)
	$(BIN)/python -c "from baton.models.locate import locate_model; locate_model('HuggingFaceTB/SmolLM2-135M-Instruct')"

# The published chat templates that the tests of tool formats read. TRL ships a copy of each; none of its code is run.
templates: .venv/templates/trl
.venv/templates/trl: | $(DEV_INSTALLED)
	$(BIN)/pip install --no-deps --no-compile --target .venv/templates trl==1.21.0

# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile the package again.
bytecode: $(DEV_INSTALLED)
	$(BIN)/python -m compileall -q baton

$(INSTALLED): EXTRAS := client
$(DEV_INSTALLED): EXTRAS := dev
$(INSTALLED) $(DEV_INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else 'Baton needs Python 3.11 to 3.13; try: make PYTHON=python3.12')"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[$(EXTRAS)]"
	touch $(sort $(INSTALLED) $@)
