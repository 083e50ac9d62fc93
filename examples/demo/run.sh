#!/bin/sh
# Starts a cluster of its own, runs tasks.jsonl on it, and removes the cluster. Run `make build` first.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
paddock=$here/../../bin/paddock
if [ ! -x "$paddock" ]; then
	echo "demo: bin/paddock is missing: run 'make demo', which builds it" >&2
	exit 1
fi

tmp=$(mktemp -d)
dev=
rollout=

stop() {
	kill -s "$1" "$2" 2>/dev/null
	wait "$2" 2>/dev/null
}

clean_up() {
	status=$?
	trap '' HUP INT TERM PIPE # a second Ctrl-C must not leave the cluster running
	set +e
	[ -z "$rollout" ] || stop KILL "$rollout" # its leases end with the cluster
	if [ -n "$dev" ] && ! stop TERM "$dev" && [ "$status" = 0 ]; then
		echo "demo: the cluster did not stop cleanly; see $tmp/dev.log" >&2
		exit 1
	fi
	rm -rf "$tmp"
	exit "$status"
}
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 141' PIPE
trap 'exit 143' TERM

echo "Starting Nomad, Consul, Vault and a pool of gVisor sandboxes..."
"$paddock" dev --dir "$tmp/cluster" >"$tmp/dev.log" 2>&1 &
dev=$!
until [ -s "$tmp/cluster/env" ]; do
	if ! kill -0 "$dev" 2>/dev/null; then
		cat "$tmp/dev.log" >&2
		echo "demo: the cluster did not start; 'bin/paddock doctor' says what this host lacks" >&2
		exit 1
	fi
	sleep 0.2
done
# shellcheck source=/dev/null
. "$tmp/cluster/env"

echo "Grading attempts at four bugs. Only those named right/ should score 1."
echo
# In the background, since a shell runs no trap while it waits for a foreground command.
"$paddock" rollout "$here/tasks.jsonl" --out "$tmp/results.jsonl" --table &
rollout=$!
wait "$rollout"
rollout=
echo
echo "Stopping the cluster and removing its files..."
