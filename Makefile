# Each target installs what it needs from uv.lock. It takes only make and Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
UV := .tools/bin/uv
RUN := UV_PROJECT_ENVIRONMENT=$(VENV) $(UV) run --frozen --compile-bytecode --python $(PYTHON)

.PHONY: demo docs test test-all test-slow test-jax test-lowest lint format benchmark lock

demo: $(UV)
	$(RUN) --no-dev sharedparts demo -o demo

# Writes site/index.html. A broken link is an error.
docs: $(UV)
	$(RUN) --group docs sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . site

test: $(UV)
	$(RUN) pytest -n auto --dist loadfile -m "not slow"

test-all: $(UV)
	$(RUN) pytest -n auto --dist worksteal

# Any ten consecutive turns cover all the rotating tests.
TURN ?= 0
test-slow: $(UV)
	$(RUN) pytest -n auto --dist worksteal -m slow --turn $(TURN) --durations 20

test-jax: $(UV)
	$(RUN) pytest -n auto --dist worksteal -m every_jax

test-lowest: $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv-lowest
	$(UV) pip install --quiet --python .venv-lowest --resolution lowest-direct -r pyproject.toml --extra dinov2
	$(UV) pip install --quiet --python .venv-lowest --reinstall-package sharedparts . pytest pytest-xdist nbclient pycocotools
	.venv-lowest/bin/pytest -n auto --dist loadfile -m "not slow"

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy -p sharedparts

format: $(UV)
	$(RUN) ruff format .
	$(RUN) ruff check --fix .

# For example: make benchmark NAME=speed
benchmark: $(UV)
	PYTHONPATH=tests/oracles $(RUN) --group benchmarks python benchmarks/$(NAME).py $(ARGS)

lock: $(UV)
	$(UV) lock

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet "uv>=0.9"
