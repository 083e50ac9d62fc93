#!/bin/sh
# Usage: tools/run.sh TOOL [ARG...]
# Runs a developer's tool from the top of the checkout, and gets it first if need be.
# `tools/run.sh where NAME` only prints the directory of browser, e2b-older, verl, npm, python, compat, languages or otlp.
set -eu

ruff_version=0.17.5
python_version=3.12
node_version=22
verl_version=0.9.1
cache=${PADDOCK_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/paddock}/tools

# install_packages is for the tools that come from the distribution.
install_packages() {
	if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
		echo "Install these with your package manager, then try again: $*" >&2
		exit 1
	fi
	echo "Installing $*" >&2
	# A broken third-party source fails the update and does not matter; the install will tell.
	apt-get -qq update >&2 || true
	DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 --no-install-recommends install "$@" >/dev/null
}

# cached KEY FILL sets $entry to a directory of the cache, which the function FILL makes if need be.
# Environments cannot be moved, so a mark tells a whole one from what an interrupted run left.
cached() {
	entry=$cache/$1
	[ ! -e "$entry/.whole" ] || return 0
	mkdir -p "$cache"
	(
		flock 9
		[ ! -e "$entry/.whole" ] || exit 0
		echo "Getting $1" >&2
		rm -rf "$entry"
		"$2" "$entry" >&2
		touch "$entry/.whole"
	) 9>"$entry.lock"
}

# digest names the contents of its files.
digest() {
	cat "$@" | sha256sum | cut -c-12
}

build_golangci_lint() {
	CGO_ENABLED=0 go build -C tools/lint -o "$(realpath "$1")/" tool
}

build_otlp() {
	CGO_ENABLED=0 go build -C tools/otlp -buildvcs=false -o "$(realpath "$1")/" .
}

fetch_ruff() {
	python3 -m pip --version >/dev/null 2>&1 || install_packages python3-pip
	PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-deps --target "$1" "ruff==$ruff_version"
}

# Harbor needs a newer Python than Debian has, and E2B's SDK a newer Node.
fetch_languages() {
	command -v micromamba >/dev/null || { echo "Install micromamba, which gets Python and Node for the tests." && exit 1; }
	micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "python=$python_version" "nodejs=$node_version" uv
}

fetch_python() {
	uv venv --quiet --python python3 "$1"
	uv pip install --quiet --compile-bytecode --python "$1/bin/python" --requirement tools/python/requirements.txt
}

# fetch_package gets a package or a list of them, to be put before the environment's own.
fetch_package() {
	uv pip install --quiet --no-deps --python python3 --target "$1" "$package"
}

fetch_npm() {
	mkdir "$1"
	cp tools/npm/package.json tools/npm/package-lock.json "$1"
	npm ci --prefix "$1" --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel error
}

fetch_compat() {
	e2e/compat/packages/fetch.sh "$1"
}

fetch_node_and_go() {
	e2e/testdata/grading/languages.sh "$1"
}

# get NAME sets $entry to the files of a long test's template or one of the clients' environments, and puts Python and Node on PATH.
get() {
	cached "python-$python_version-node-$node_version" fetch_languages
	PATH=$entry/bin:$PATH
	case $1 in
	python)
		cached "python-$python_version-$(digest tools/python/requirements.txt)" fetch_python
		PATH=$entry/bin:$PATH
		;;
	browser)
		command -v chromium >/dev/null || install_packages chromium
		package=--requirement=tools/python/browser.txt && cached "browser-$(digest tools/python/browser.txt)" fetch_package
		;;
	e2b-older) package=--requirement=tools/python/e2b-older.txt && cached "e2b-$(digest tools/python/e2b-older.txt)" fetch_package ;;
	# Its dependencies are for training, and the client of /run_code needs none of them.
	verl) package=verl==$verl_version && cached "verl-$verl_version" fetch_package ;;
	npm) cached "npm-$(digest tools/npm/package-lock.json)" fetch_npm ;;
	compat) cached "compat-$(digest e2e/compat/packages/*)" fetch_compat ;;
	languages) cached "languages-$node_version-$(go env GOVERSION | digest - e2e/testdata/grading/languages.sh)" fetch_node_and_go ;;
	*) echo "Unknown environment: $1" >&2 && exit 2 ;;
	esac
}

[ -e tools/run.sh ] || { echo "Run this from the top of the checkout." >&2 && exit 2; }
tool=$1
shift
case $tool in
golangci-lint)
	# It reads only the Go that it was built with, or an older one.
	cached "golangci-lint-$(go env GOVERSION | digest - tools/lint/go.mod tools/lint/go.sum)" build_golangci_lint
	exec "$entry/golangci-lint" "$@"
	;;
ruff)
	cached "ruff-$ruff_version" fetch_ruff
	exec "$entry/bin/ruff" "$@"
	;;
python | mypy | uv)
	get python
	PYTHONPATH=$PWD/sdk/python/src${PYTHONPATH:+:$PYTHONPATH} exec "$tool" "$@"
	;;
where)
	if [ "$1" = otlp ]; then
		cached "otlp-$(digest tools/otlp/*)" build_otlp
	else
		get "$1"
	fi
	echo "$entry"
	;;
shellcheck)
	command -v shellcheck >/dev/null || install_packages shellcheck
	exec shellcheck "$@"
	;;
systemd-analyze)
	# This package does not make systemd the init; systemd-sysv would.
	command -v systemd-analyze >/dev/null || install_packages systemd
	exec systemd-analyze "$@"
	;;
vagrant)
	command -v vagrant >/dev/null || install_packages vagrant
	# It keeps state even when it only validates, which stays out of the checkout and the user's own.
	VAGRANT_CHECKPOINT_DISABLE=1 VAGRANT_HOME=$cache/vagrant VAGRANT_DOTFILE_PATH=$cache/vagrant/dotfile exec vagrant "$@"
	;;
go-with-cgo)
	echo '#include <pthread.h>' | $(go env CC) -E - >/dev/null 2>&1 || install_packages gcc libc6-dev
	CGO_ENABLED=1 exec go "$@"
	;;
*)
	echo "Unknown tool: $tool" >&2
	exit 2
	;;
esac
