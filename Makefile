# Each target installs what it needs. The lab and missing system packages need root, which they get through sudo.
PYTHON ?= python3
BIN := .venv/bin
ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
# As root, so nothing may be written into the work tree.
IN_LAB := $(if $(ROOT),sudo --preserve-env=CI$(shell printf ',%s' LAB_CACHE LAB_SUITE LAB_KUBERNETES)) env PYTHONDONTWRITEBYTECODE=1 $(BIN)/python

.PHONY: test check lint unit packaging lab demo soak bench proof deb rpm lock proto manual clean lab-tools package-tools lab-packages

test: check packaging lab

# Once .venv exists, this needs neither the network nor root.
check: lint unit

lint: $(BIN)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

unit: $(BIN)/.installed
	$(BIN)/pytest -q tests/unit --numprocesses=auto $(ARGS)

packaging: $(BIN)/.installed package-tools
	$(BIN)/pytest -q tests/packaging

lab: lab-packages
	$(IN_LAB) -m pytest -v -p no:cacheprovider tests/e2e -m 'not variant' $(ARGS)

demo: lab-packages
	@$(IN_LAB) -m tests.e2e.demo

soak: lab-packages
	$(IN_LAB) -m tests.e2e.soak $(ARGS)

bench: lab-packages
	$(IN_LAB) -m tests.bench $(ARGS)

proof: lab-packages
	@packaging/apt-install ansible-core e2fsprogs qemu-system-x86
	$(IN_LAB) -m pytest -v -p no:cacheprovider tests/proof tests/e2e -k 'proof or variant' $(ARGS)

deb rpm: $(BIN)/.installed package-tools
	$(BIN)/python packaging/build.py $@ $(ARGS)

# One package serves every Python, so each library that it ships has one version.
lock: $(BIN)/.installed
	$(BIN)/uv pip compile -q --universal --fork-strategy fewest --python-version 3.10 --generate-hashes --no-header --no-annotate \
		pyproject.toml -o packaging/requirements.lock $(ARGS)
	$(BIN)/uv pip compile -q --universal --python-version 3.10 --generate-hashes --no-header --no-annotate \
		pyproject.toml --group dev -c packaging/requirements.lock -o requirements.lock $(ARGS)

proto: $(BIN)/.installed
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. k3s_shutdownd/runtime/cri.proto k3s_shutdownd/runtime/csi.proto

manual: $(BIN)/.installed
	$(BIN)/python -m tests.manual

clean:
	rm -rf .venv build dist

$(BIN)/.installed: requirements.lock
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || packaging/apt-install python3-venv
	@command -v openssl >/dev/null || packaging/apt-install openssl
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --require-hashes --no-deps -r requirements.lock
	@touch $@

package-tools:
	@packaging/apt-install ca-certificates dpkg rpm

lab-tools:
	@packaging/apt-install ca-certificates debian-archive-keyring iproute2 mmdebstrap mount nftables openssl util-linux

# Built before sudo, so that the dependencies' cache under build/ stays the user's.
lab-packages: $(BIN)/.installed lab-tools
	@$(BIN)/python packaging/build.py deb --out build/lab >/dev/null
