#!/bin/sh
# Makes the account $1 unless it exists. An image need not have useradd.
set -eu
name=$1
if ! cut -d: -f1 /etc/passwd | grep -qxF "$name"; then
	id=1000
	while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
	echo "$name:x:$id:$id::/home/$name:/bin/bash" >>/etc/passwd
	cut -d: -f1 /etc/group | grep -qxF "$name" || echo "$name:x:$id:" >>/etc/group
	[ ! -e /etc/shadow ] || echo "$name:*:1::::::" >>/etc/shadow
	mkdir -p "/home/$name"
	[ ! -d /etc/skel ] || cp -R /etc/skel/. "/home/$name"
	chown -R "$id:$id" "/home/$name"
fi
