# The development environment holds PyTorch, the linters and the clients that the tests drive. It is built
# once, in the user's cache. Set ROLLMILL_PYTHON to use an environment of your own that has all of them.
ROLLMILL_PYTHON ?= $(eval ROLLMILL_PYTHON := $(shell go run -trimpath ./internal/pyenv/devenv python/requirements-dev.txt))$(ROLLMILL_PYTHON)
PYTHON = $(or $(ROLLMILL_PYTHON),$(error the Python environment could not be built))
GOLANGCI_LINT ?= golangci-lint
GO_TEST = ROLLMILL_PYTHON=$(PYTHON) go test -trimpath -count=1

# The binary that tests build shares their build cache. The linter runs vet, so the tests need not.
export GOFLAGS := $(shell go env GOFLAGS) -trimpath -vet=off
export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: build test test-go test-python test-docker lint lint-go lint-python lint-typescript lint-make learn chaos interop bench fuzz

build:
	CGO_ENABLED=0 go build -trimpath -o bin/rollmill ./cmd/rollmill

test: test-go test-python test-docker

# Packages run side by side, and PyTorch's threads spin when they share cores.
test-go:
	OMP_NUM_THREADS=1 $(GO_TEST) -race -timeout 30m -skip '^TestDocker' ./...

test-python:
	cd python && $(PYTHON) -m pytest -q -p no:cacheprovider

# The engine's namespace has no network, so everything is downloaded first.
test-docker:
	go mod download
	ROLLMILL_PYTHON=$(PYTHON) .ci/engine go test -trimpath -count=1 -race -timeout 30m -run '^TestDocker' \
		$$(grep -rl --include='*_test.go' '^func TestDocker' . | sed 's|/[^/]*$$||' | sort -u)

lint: lint-go lint-python lint-typescript lint-make

# The long targets do not run in CI, so this is what shows that their recipes expand.
lint-make:
	$(MAKE) -n learn chaos interop bench fuzz >/dev/null

# The linter's cache names files by their absolute paths, so each checkout has its own.
lint-go:
	GOLANGCI_LINT_CACHE=$(CURDIR)/.cache/golangci-lint $(GOLANGCI_LINT) run --allow-parallel-runners ./...

lint-python:
	$(PYTHON) -m ruff check --no-cache .
	$(PYTHON) -m ruff format --no-cache --check $$(git ls-files '*.py')
	cd python && $(PYTHON) -m mypy --cache-dir ../.cache/mypy
	for dir in $$(git ls-files 'examples/*.py' | grep -v -e /test_ -e /testdata/ | sed 's|/[^/]*$$||' | sort -u); do \
		(cd python && MYPYPATH=. $(PYTHON) -m mypy --cache-dir ../.cache/mypy ../$$dir/*.py) || exit; \
	done

# In a copy, so that no node_modules lands in a folder that the binary embeds.
lint-typescript:
	for config in $$(git ls-files '*tsconfig.json'); do \
		dir=$${config%/*}; copy=.cache/tsc/$$dir; \
		rm -rf $$copy && mkdir -p $$copy && cp -R $$dir/. $$copy && \
		(cd $$copy && npm ci --silent --no-audit --no-fund --prefer-offline && npx --no-install tsc --noEmit) || exit; \
	done

# Each of these runs the tests of the files that carry its build tag. RUN=pattern picks some.
tagged = $$(grep -rl --include='*_test.go' '^//go:build $@' .)
all_tagged = ^($$(grep -ho '^func Test[A-Za-z0-9_]*' $(tagged) | cut -c6- | grep -vx TestMain | paste -sd '|' -))$$
learn chaos interop bench:
	$(GO_TEST) -v -p 1 -timeout 4h -tags $@ \
		-run "$(or $(RUN),$(all_tagged))" \
		$$(dirname $(tagged) | sort -u)

fuzz:
	go test -trimpath -run '^$$' -fuzz FuzzDecode -fuzztime 1m ./pkg/messages
