#!/bin/sh
# Makes this machine part of a Paddock cluster: writes its configuration and starts its services.
# It downloads nothing and is safe to repeat. Run it as root, with paddock, consul, nomad and, on a
# server, vault on PATH; a node also needs paddock-sentry and paddock-guest.
#
# The first server starts the cluster, and writes a join file DIR/NAME.json for each other machine:
#
#   provision.sh --role server --name NAME --address IP --store DIR|URL \
#       [--node NAME]... [--server NAME=IP]... [--tenant NAME]... [--out DIR]
#
# Every other machine needs its join file, which holds its name and its secrets:
#
#   provision.sh --role cpu|gpu|server --address IP --join FILE
#
# --node, --server, --tenant and --out (default /etc/paddock/cluster/join) go to `paddock bootstrap`,
# and all else to `paddock configure`. Afterwards /etc/paddock/cluster/admin.env, on the first
# server, points a shell's paddock, nomad, consul and vault at the cluster.
#
#   Service            On       Runs
#   paddock-consul     all      consul agent -config-dir /etc/paddock/consul.d
#   paddock-vault      servers  vault server -config /etc/paddock/vault.d
#   paddock-nomad      all      nomad agent -config /etc/paddock/nomad.d
#   paddock-certs      all      with /etc/paddock/certs.env:
#                               paddock certs renew --role ${PADDOCK_CERT_ROLE} --dir /var/lib/paddock/tls --watch
#   paddock-allocator  servers  with /etc/paddock/allocator.env, then allocator.local.env if it exists:
#                               paddock allocator --listen ${PADDOCK_LISTEN} --store ${PADDOCK_STORE}
#                                 --token-file /etc/paddock/token --node-ca /var/lib/paddock/tls/ca.pem
#                                 --node-cert /var/lib/paddock/tls/cert.pem --node-key /var/lib/paddock/tls/key.pem
#                                 --tls-cert /etc/paddock/tls/api.pem --tls-key /etc/paddock/tls/api-key.pem
#                                 $PADDOCK_ALLOCATOR_ARGS
#
# Nomad, for the driver, and the allocator also read /etc/paddock/otel.env if it exists.
# All run as root. Nomad finds the driver in /usr/lib/paddock/plugins, and state lies in
# /var/lib/paddock/{consul,vault,nomad,driver,tls}.
#
#   PADDOCK_ROOT   a directory to put before all those paths
#   PADDOCK_START  a program that starts the service that it is given, in place of systemctl
set -eu

root=${PADDOCK_ROOT:-/}

fail() {
	echo "provision.sh: $*" >&2
	exit 2
}

# A service that runs is left alone: a restart would seal Vault.
start() {
	for service; do
		if [ -n "${PADDOCK_START:-}" ]; then
			"$PADDOCK_START" "$service"
		else
			systemctl enable --now "$service"
		fi
	done
}

# certify returns once Vault has given this machine a certificate, which shows that it has joined.
certify() {
	start paddock-certs
	tries=0
	until [ -s "$root/var/lib/paddock/tls/cert.pem" ]; do
		[ $((tries += 1)) -le 1200 ] || fail "no certificate after 4 minutes: see the log of paddock-certs"
		sleep 0.2
	done
}

# with COMMAND ARGUMENT... runs `paddock COMMAND` with the arguments that are meant for it.
with() {
	command=$1
	shift
	for argument; do
		shift
		case $argument in
		--node | --node=* | --server | --server=* | --tenant | --tenant=* | --out | --out=*) owner=bootstrap ;;
		--*) owner=configure ;;
		esac
		if [ "$owner" = "$command" ]; then
			set -- "$@" "$argument"
		fi
	done
	paddock "$command" --root "$root" "$@"
}

role='' joins='' invites='' previous='' owner=configure
for argument; do
	case $previous=$argument in
	*=-h | *=--help)
		sed -n '2,/^set /s/^# \{0,1\}//p' "$0"
		exit
		;;
	--role=* | *=--role=*) role=${argument#--role=} ;;
	esac
	case ${argument%%=*} in
	--join) joins=yes ;;
	--node | --server | --tenant | --out) invites=$argument ;;
	esac
	previous=${argument%%=*}
	[ "$previous" = "$argument" ] || previous=''
done
case $role in
server) needs='consul vault nomad' ;;
cpu | gpu) needs='consul nomad paddock-sentry' ;;
*) fail "give --role server, cpu or gpu (see --help)" ;;
esac
[ -z "$joins" ] || [ -z "$invites" ] || fail "$invites is for the first server, which has no --join"
for program in paddock $needs; do
	command -v "$program" >/dev/null || fail "$program is not on PATH: install it first"
done

with configure "$@"
if [ "$role" = server ]; then
	start paddock-consul paddock-vault paddock-nomad
	[ -n "$joins" ] || with bootstrap "$@"
	certify
	start paddock-allocator
else
	start paddock-consul
	certify
	start paddock-nomad
fi
