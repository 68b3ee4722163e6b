PYTHON ?= python3
WORKERS ?= auto
BIN := .venv/bin
READY := .venv/installed
PYTEST = $(BIN)/pytest --numprocesses=$(WORKERS) --maxprocesses=8 --dist=worksteal
IMAGE ?= localhost/reconciler:dev
BASE ?= localhost/reconciler-base
# This driver, and chroot isolation, work even inside another container.
BUILDAH ?= buildah --storage-driver vfs

.PHONY: demo test quick lint bench chaos fuzz image base requirements

demo: $(READY)
	$(BIN)/reconciler demo $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

# The tests that need no server. tests/conftest.py chooses them.
quick: $(READY)
	$(PYTEST) -m 'not slow' $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks --write docs/performance.md $(ARGS)

chaos: $(READY)
	$(BIN)/python -m tests.chaos.run --faults 1000 $(ARGS)

# ARGS names targets and a time, as in ARGS='yaml --seconds 60'. By default each runs for three minutes.
fuzz: $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

# Needs root, buildah and debootstrap. Builds the image, and runs `sync` from it against the sandbox.
image: $(READY) $(if $(filter localhost/reconciler-base,$(BASE)),base)
	$(BUILDAH) bud --isolation chroot --build-arg BASE=$(BASE) --tag $(IMAGE) .
	IMAGE=$(IMAGE) BUILDAH='$(BUILDAH)' $(BIN)/pytest tests/shipping/check_image.py

# Debian without a registry, made once. It trusts the certificate authorities that were added to this machine.
base:
	$(BUILDAH) inspect --type image $(BASE) >/dev/null 2>&1 || { \
	  set -e; root=$$(mktemp -d); trap 'rm -rf --one-file-system "$$root"' EXIT; chmod 755 "$$root"; \
	  debootstrap --variant=minbase bookworm "$$root"; \
	  rm -f "$$root"/var/cache/apt/archives/*.deb; \
	  cp -rL /usr/local/share/ca-certificates "$$root/usr/local/share/"; \
	  container=$$($(BUILDAH) from scratch); \
	  $(BUILDAH) add "$$container" "$$root" /; \
	  $(BUILDAH) config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$$container"; \
	  $(BUILDAH) commit --rm "$$container" $(BASE); }

# Needs uv. The image installs exactly these; ARGS=--upgrade moves them to the newest.
requirements:
	uv pip compile --quiet --universal --generate-hashes --python-version 3.11 --extra sandbox \
	  --custom-compile-command 'make requirements' pyproject.toml -o requirements.txt $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
