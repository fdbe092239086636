# Any Python with the venv module. It only installs uv, which provides the project's Python.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
UV_VERSION := 0.14.1
UV := .uv/$(UV_VERSION)/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python .venv --compile-bytecode -c constraints.txt
# Without Node.js, the tests of the TypeScript example are skipped.
NODE_PACKAGES := $(if $(shell command -v node),examples/agents/vercel-ai/node_modules/.installed)

.PHONY: demo install test test-slow lint bench

demo: .venv/installed
	$(BIN)/spanwarden demo

# EXTRAS names optional dependencies, such as EXTRAS=kafka,mcp.
install: .venv/installed | $(UV)
	$(if $(EXTRAS),$(INSTALL) -e '.[$(EXTRAS)]')

test: .venv/installed-dev $(NODE_PACKAGES)
	$(BIN)/pytest -n auto --dist worksteal -rs

# Also needs root, Python 3.15, and buildah, unshare, ip and SeaweedFS's `weed` on PATH.
test-slow: .venv/installed-dev $(NODE_PACKAGES) | $(UV)
	$(INSTALL) -e '.[ray]'
	$(BIN)/pytest -m slow -rs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks

%/node_modules/.installed: %/package.json
	cd $* && npm install --no-audit --no-fund --loglevel=error
	touch $@

# In the clone, a pyenv shim would read .python-version and fail if that version is missing.
$(UV):
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv/$(UV_VERSION)"
	$(@D)/python -m pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)

# Recreate .venv if its interpreter is missing or has another version.
# --seed adds pip, without which `pip` in the activated environment installs into another Python.
ifeq ($(filter $(PYTHON_VERSION).%,$(shell $(BIN)/python --version 2>/dev/null)),)
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg: | $(UV)
	$(UV) venv --quiet --clear --seed .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	$(INSTALL) -e .
	$(BIN)/python -m compileall -q spanwarden
	touch $@

.venv/installed-dev: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	$(INSTALL) -e '.[dev]'
	$(BIN)/python -m compileall -q spanwarden
	touch $@ .venv/installed
