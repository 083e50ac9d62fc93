#!/bin/sh
# Stands in for `systemctl enable --now UNIT`: runs the unit's ExecStart under PADDOCK_ROOT with its
# variables, and again whenever it ends.
set -eu
log=$PADDOCK_ROOT/log/$1.log
[ ! -e "$log" ] || exit 0
script=$(sed -E -e ':a' -e '/\\$/{N;s/\\\n//;ba' -e '}' "$(dirname "$0")/../../../deploy/systemd/$1.service" | sed -E -n \
	-e 's#/(etc|var/lib)/paddock#${PADDOCK_ROOT}&#g' \
	-e 's/^Environment=//p' \
	-e 's/^EnvironmentFile=-(.*)/[ ! -e \1 ] || . \1/p' \
	-e 's/^EnvironmentFile=/. /p' \
	-e 's/^ExecStart=/exec /p')
setsid sh -c 'while :; do sh -aec "$1"; sleep 0.5; done' sh "$script" </dev/null >"$log" 2>&1 &
