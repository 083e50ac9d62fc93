#!/bin/sh
# Usage: run.sh DIR
# Builds the template and grades four patches, on the cluster that PADDOCK_ADDR names. DIR gets the files.
set -eu

here=$(dirname "$0")
out=${1:?give a directory for the downloaded package and the results}

python3 "$here/prepare.py" "$out"
paddock template build swe-inflection --file "$here/template.hcl" --context "$out/context"
paddock rollout "$out/tasks.jsonl" --out "$out/results.jsonl" --table
