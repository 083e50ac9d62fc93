#!/bin/sh
# Usage: [FUZZTIME=30s] tools/fuzz.sh [DIR...]
# Runs each fuzz target under the directories in turn. Go keeps an input that fails in the
# package's testdata/fuzz, where it is a test from then on.
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- .

targets=$(grep -rHo --include='*_test.go' '^func Fuzz[A-Za-z0-9_]*' "$@" | sed 's/:func /:/' | sort)
if [ -z "$targets" ]; then
	echo "There is no fuzz target under $*" >&2
	exit 1
fi

failed=
for target in $targets; do
	package=$(dirname "${target%:*}")
	name=${target##*:}
	echo "== $package $name"
	# By default, shrinking one input that reaches new code may take a minute.
	go test -vet=off "./$package" -run '^$' -fuzz "^$name\$" -fuzztime "${FUZZTIME:-30s}" -fuzzminimizetime 20x || failed="$failed $name"
done
if [ -n "$failed" ]; then
	echo "Failed:$failed" >&2
	exit 1
fi
