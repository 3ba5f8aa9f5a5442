PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CLIENTS := .venv-clients
WORKERS ?= 6
PIP = $(BIN)/python -m pip --quiet --disable-pip-version-check

unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test clients criu mpi guest chaos lint bench clean

demo: $(VENV)/installed
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

# There are more workers than a small machine has cores, because tests with daemons mostly wait.
# The workers take the tests one by one, in the order that tests/conftest.py gives them.
# The source is compiled first, because the users on the tests' hosts may not write its bytecode.
test: $(VENV)/installed-test
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=load --maxschedchunk=1 $(ARGS)

# Real programs that drive TORQUE. Until they are installed, `make test` skips tests/clients.
clients: $(CLIENTS)/installed

# A CRIU that is new enough, for the tests, on Debian. Until there is one, those tests skip.
criu: .criu/bin/criu

# Intel MPI and Open MPI 5, for the tests, which skip without them. The latter needs micromamba.
mpi: .mpi/intel/installed .mpi/openmpi5/installed

# Pure cgroup v2 and systemd, in an emulated Debian. It needs root, and takes minutes.
guest:
	PYTHON=$(PYTHON) tests/guest/run $(ARGS)

# Real daemons under faults, with every promise checked. It needs root, and takes many minutes.
chaos: $(VENV)/installed-test
	$(BIN)/python -m tests.chaos $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check src tests benchmarks deploy examples
	$(BIN)/ruff format --check src tests benchmarks deploy examples
	$(BIN)/mypy
	$(BIN)/lint-imports

# On a plain installation, as users have: an editable one starts more slowly.
bench:
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip --quiet --disable-pip-version-check install '.[bench]'
	PATH="$(CURDIR)/.criu/bin:$$PATH" .venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) $(CLIENTS) .venv-bench .criu .mpi .guest

.criu/bin/criu: scripts/fetch-criu
	scripts/fetch-criu .criu

.mpi/intel/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip --quiet --disable-pip-version-check install 'impi-rt>=2021.15'
	touch $@

.mpi/openmpi5/installed:
	@command -v micromamba >/dev/null || { echo 'Open MPI 5 needs micromamba' >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels \
		--channel conda-forge 'openmpi=5'
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --editable .
	touch $@

# Most modules of these tools are never imported, so none is compiled ahead.
$(VENV)/installed-%: $(VENV)/installed
	$(PIP) install --no-compile --editable '.[$*]'
	touch $@

# Apart from Torsion: they would hold back its psutil, and could hide a dependency that it forgot
# to declare. Most of their modules are never imported, so none is compiled ahead.
$(CLIENTS)/installed: pyproject.toml
	$(PYTHON) -m venv $(CLIENTS)
	$(PYTHON) -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*project["optional-dependencies"]["clients"], sep="\n")' < $< > $(CLIENTS)/wanted.txt
	$(CLIENTS)/bin/python -m pip --quiet --disable-pip-version-check install --no-compile \
		--requirement $(CLIENTS)/wanted.txt
	touch $@
