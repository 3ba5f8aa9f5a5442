PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP = $(BIN)/python -m pip --quiet --disable-pip-version-check

.PHONY: demo test guest lint bench clean

demo: $(VENV)/installed
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

# More workers than a small machine has cores: system tests spend most of their time waiting.
test: $(VENV)/installed-test
	$(BIN)/python -m pytest --numprocesses=4 --dist=worksteal $(ARGS)

# Pure cgroup v2 and systemd, in an emulated Debian. It needs root, and takes minutes.
guest:
	PYTHON=$(PYTHON) tests/guest/run $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check src tests benchmarks examples
	$(BIN)/ruff format --check src tests benchmarks examples
	$(BIN)/mypy
	$(BIN)/lint-imports

# On a plain installation, as users have: an editable one starts more slowly.
bench:
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip --quiet --disable-pip-version-check install .
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) .venv-bench .guest

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(PIP) install --editable '.[$*]'
	touch $@
