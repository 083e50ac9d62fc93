#!/bin/sh
# Usage: e2e/testdata/grading/languages.sh DIR
# Makes DIR/root, the files that the template "languages" has on top of "base": Node, npm and Go, all in /usr/local.
# `tools/run.sh where languages` calls it, with Node on PATH.
set -eu
umask 022

root=$(realpath -m "$1/root")
mkdir -p "$root/usr/local/bin" "$root/usr/local/lib/node_modules"
cd "$root/usr/local"

node=$(command -v node)
prefix=${node%/bin/node}
cp "$node" bin
ldd "$node" | awk -v prefix="$prefix/" 'index($3, prefix) == 1 { print $3 }' | xargs cp --target-directory lib
cp -R "$prefix/lib/node_modules/npm" lib/node_modules
ln -s ../lib/node_modules/npm/bin/npm-cli.js bin/npm

mkdir go
tar --create --directory "$(go env GOROOT)" --mode u+w --exclude testdata --exclude '*_test.go' --exclude src/cmd \
	VERSION go.env bin/go lib pkg src | tar --extract --directory go
ln -s ../go/bin/go bin/go

# With a cold build cache, every `go test` would first compile the standard library.
module=$(mktemp -d)
trap 'rm -r "$module"' EXIT
printf 'module warm\n\ngo 1.22\n' >"$module/go.mod"
printf 'package warm\n\nimport "testing"\n\nfunc Test(*testing.T) {}\n' >"$module/warm_test.go"
env -i CGO_ENABLED=0 GOENV=off GOCACHE="$root/root/.cache/go-build" "$PWD/go/bin/go" test -C "$module" .
chmod 700 "$root/root"
