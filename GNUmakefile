# Static binaries. The linters and the end-to-end tests use the same setting, and so share
# compiled packages with the build; only the race detector needs its own.
export CGO_ENABLED := 0
# gVisor reaches into Go's runtime, and so fits few versions of it. Any Go since 1.21 fetches this one.
export GOTOOLCHAIN := go$(shell sed -n 's/^go //p' go.mod)

TOOL     := tools/run.sh
COMMANDS := ./cmd/paddock ./cmd/paddock-guest ./cmd/paddock-init ./cmd/paddock-sentry ./plugins/nomad-driver-paddock

# sources lists the files of one name pattern, in a clone or an unpacked archive alike.
sources = $(shell find . \( -name '.?*' -o -name testdata -o -path ./bin -o -path ./dist \) -prune -o -type f -name '$(1)' -print)
PYTHON  = $(call sources,*.py)
SCRIPTS = $(call sources,*.sh) .ci/run deploy/debian/postinst deploy/debian/prerm

.PHONY: help binaries build dist demo test unit unit-raced unit-unraced e2e clients upgrade compat grading bench soak fuzz lint fmt generate clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9]+:.*## / { printf "make %-9s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

binaries: ## Build bin/, and nothing else
	@test "$$(uname -s)" = Linux || { echo "Paddock runs on Linux; use a virtual machine." >&2; exit 1; }
	go build -o bin/ $(COMMANDS)

build: binaries ## Build bin/, and get what 'bin/paddock dev' needs
	bin/paddock setup

dist: ## Build archives and a .deb into dist/; VERSION=1.2.3 names them
	rm -rf dist
	deploy/dist.sh dist

demo: build ## Run some episodes on a local cluster
	examples/demo/run.sh

# The last two each leave a core idle for much of their time.
test: ## Run every check and test
	$(MAKE) lint
	$(MAKE) unit
	$(MAKE) --jobs=2 --output-sync=target e2e clients

# These packages spend their tests hashing, packing and emulating, which the race detector slows
# most. The sentry would have it compile all of gVisor again. `make unit UNRACED=none` gives it every package.
UNRACED := internal/(image|toolchain|guest/machine|sandbox/(cgroup|qemu|gvisor/sentry))|hcl|cmd/paddock-sentry
# These tests of rollout run an episode for every fault at every call. Its other tests have the race detector.
EXHAUSTIVE := ^TestOneFaultAnywhere
PACKAGES = go list ./... | grep -Ev '/e2e(/|$$)'

# Many tests wait for servers, so it takes three packages to keep two cores busy. The linter has run vet.
unit: build ## Run the packages' own tests, most of them with the race detector
	$(MAKE) --jobs=2 --output-sync=target unit-raced unit-unraced

unit-raced:
	$(PACKAGES) | grep -Ev '/paddock/($(UNRACED))(/|$$)' | \
		GORACE=atexit_sleep_ms=0 xargs $(TOOL) go-with-cgo test -vet=off -race -p 3 -count=1 -timeout 15m -skip '$(EXHAUSTIVE)'

unit-unraced:
	$(PACKAGES) | grep -E '/paddock/($(UNRACED))(/|$$)' | xargs -r go test -vet=off -p 2 -count=1 -timeout 15m
	go test -vet=off -count=1 -timeout 15m -run '$(EXHAUSTIVE)' ./rollout

e2e: build ## Run the end-to-end tests, on real Nomad, Consul, gVisor and QEMU
	go test -vet=off -parallel 3 -count=1 -timeout 30m ./e2e/...

clients: build ## Run the tests of the Python SDK and of others' clients
	$(TOOL) python -m pytest e2e/clients

# Not part of `make test`, since building a release and its runsc takes minutes the first time.
upgrade: build ## Upgrade a running cluster from each earlier release; needs the git history
	go test -vet=off -tags upgrade -count=1 -timeout 60m -run '^TestUpgradeFromEachRelease$$' ./e2e

bench: build ## Measure Paddock beside bare runsc; BENCH='-only lease -json FILE' passes flags
	go run ./e2e/bench $(BENCH)

compat: build ## Compare real test suites between the host's kernel and a sandbox; COMPAT='-only psutil' passes flags
	files=$$($(TOOL) where compat) && go run ./e2e/compat -files "$$files/root" $(COMPAT)

grading: build ## Grade the whole corpus of episodes, and HumanEval; GRADING='-k dodge' passes flags to pytest
	$(TOOL) python -m pytest e2e/grading $(GRADING)

soak: build ## Run 10,000 episodes under faults; SOAK='-episodes N -seed S' changes that
	go run ./e2e/soak $(SOAK)

fuzz: ## Run each fuzz target for FUZZTIME, 30s by default
	tools/fuzz.sh

lint: ## Check formatting and go.mod, and run the linters
	go mod tidy -diff
	$(TOOL) golangci-lint run
	@$(TOOL) shellcheck $(SCRIPTS)
	@$(TOOL) ruff format --no-cache --diff $(PYTHON)
	@$(TOOL) ruff check --no-cache $(PYTHON)
	$(TOOL) vagrant validate --ignore-provider
	$(TOOL) mypy
	$(TOOL) python sdk/python/generate.py --check

fmt: ## Format the code and tidy go.mod
	go mod tidy
	$(TOOL) golangci-lint fmt
	$(TOOL) ruff format --no-cache $(PYTHON)

generate: ## Write the generated code again
	go generate ./...
	$(TOOL) python sdk/python/generate.py
	$(TOOL) uv pip compile --quiet --no-header --no-annotate tools/python/requirements.in -o tools/python/requirements.txt

clean: ## Remove bin/ and dist/; the per-user cache stays
	rm -rf bin dist
