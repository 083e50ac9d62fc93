#!/bin/sh
# Makes, in /site, a git repository, a Python index and an apt repository. Runs inside a sandbox.
set -eu
mkdir -p /site/simple/hello /site/apt /src/hello-1.dist-info /src/deb/DEBIAN /src/deb/opt
cd /src

echo 'print("from pip")' >hello.py
printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1\n' >hello-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >hello-1.dist-info/WHEEL
: >hello-1.dist-info/RECORD
python3 -m zipfile -c /site/simple/hello/hello-1-py3-none-any.whl hello.py hello-1.dist-info

echo 'from apt' >deb/opt/hello
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: a <a@a.test>\nDescription: a\n' >deb/DEBIAN/control
deb=/site/apt/hello.deb
dpkg-deb --build deb "$deb"
{
	cat deb/DEBIAN/control
	echo "Filename: hello.deb"
	echo "Size: $(stat -c %s "$deb")"
	echo "SHA256: $(sha256sum "$deb" | cut -d ' ' -f 1)"
} >/site/apt/Packages

git init -q
git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m 'from git'
git clone -q --bare . /site/repo.git
git -C /site/repo.git update-server-info
