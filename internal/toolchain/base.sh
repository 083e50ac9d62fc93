#!/bin/sh
# Turns a Debian root into the template "base", and runs chrooted in it. A pulled image
# gets the packages to install as arguments; a bootstrapped root has them already.
set -eu
umask 022

cat >/etc/dpkg/dpkg.cfg.d/paddock <<'EOF'
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*/*
EOF
if [ $# -gt 0 ]; then
	apt-get -q update
	apt-get -q -y -o Dpkg::Use-Pty=0 --no-install-recommends install "$@"
else
	# The host's sources may be a private mirror. apt's example names Debian's own.
	rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*
	for example in /usr/share/doc/apt/examples/debian.sources /usr/share/doc/apt/examples/sources.list; do
		if [ -e "$example" ]; then
			sed -E '/^#/d; s/ main .*/ main/' "$example" >"/etc/apt/sources.list.d/debian.${example##*.}"
			break
		fi
	done
fi

useradd --uid 1000 --user-group --create-home --shell /bin/bash user
# Without !fqdn, sudo looks up the sandbox's name on every call.
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# A sandbox is thrown away, so pip may install into the system.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
# Whatever is not compiled here is compiled again after every reset.
python3 -m compileall -q /usr/lib/python3*

# Nothing of the host that made this root stays in it.
rm -f /etc/apt/apt.conf.d/99mmdebstrap /etc/apt/apt.conf.d/99paddock-host /etc/machine-id
echo sandbox >/etc/hostname
printf '127.0.0.1\tlocalhost sandbox\n::1\tlocalhost\n' >/etc/hosts
: >/etc/resolv.conf

find /usr/share/doc /usr/share/info /usr/share/locale /usr/share/man /var/cache/apt /var/lib/apt/lists /var/log \
	! -type d ! -name copyright ! \( -type l -path '/usr/share/doc/*' \) -delete
find /tmp /var/tmp -mindepth 1 -delete
rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old

for program in bash python python3 pip pytest git curl ps ss sudo; do
	command -v "$program"
done
