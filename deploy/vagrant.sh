#!/bin/sh
# Usage: vagrant.sh NAME ROLE ADDRESS SERVER_ADDRESS NODE=ADDRESS...
# Runs in each machine of the Vagrantfile. It does what an operator does before provision.sh: installs the
# programs, and shares the store by NFS. The join files go the same way, each to its own node alone.
set -eu
export DEBIAN_FRONTEND=noninteractive

name=$1 role=$2 address=$3 server=$4
shift 4
store=/srv/paddock/store joins=/srv/paddock/join

# shellcheck disable=SC2012 # the names are ours
package=$(ls -t /vagrant/dist/paddock_*.deb | head -n 1)
[ -n "$package" ] || { echo "Run 'make dist', 'vagrant rsync' and 'vagrant provision'." >&2 && exit 1; }
case $role in
server) nfs=nfs-kernel-server programs='consul nomad vault' ;;
*) nfs=nfs-common programs='consul nomad' ;;
esac
apt-get -qq update
apt-get -qq install ca-certificates "$nfs" "$package"
for program in $programs; do
	if ! command -v "$program" >/dev/null; then
		row=$(paddock setup "$program")
		install "${row##* }" /usr/local/bin/
	fi
done
mkdir -p "$store" "$joins"

if [ "$role" != server ]; then
	grep -q " $store " /etc/fstab || echo "$server:$store $store nfs hard,_netdev 0 0" >>/etc/fstab
	mountpoint -q "$store" || mount "$store"
	mount -t nfs -o ro "$server:$joins/$name" "$joins"
	trap 'umount "$joins"' EXIT
	/usr/lib/paddock/provision.sh --role "$role" --address "$address" --join "$joins/$name.json"
	exit
fi

nodes=$*
set --
for node in $nodes; do
	set -- "$@" --node "${node%=*}"
done
/usr/lib/paddock/provision.sh --role server --name "$name" --address "$address" --store "$store" "$@"
mkdir -p /etc/exports.d
for node in $nodes; do
	install -D -m 600 "/etc/paddock/cluster/join/${node%=*}.json" "$joins/${node%=*}/${node%=*}.json"
	echo "$store ${node#*=}(rw,sync,no_root_squash,no_subtree_check)"
	echo "$joins/${node%=*} ${node#*=}(ro,no_root_squash,subtree_check)"
done >/etc/exports.d/paddock.exports
exportfs -ra
echo '[ ! -r /etc/paddock/cluster/admin.env ] || . /etc/paddock/cluster/admin.env' >/etc/profile.d/paddock.sh
