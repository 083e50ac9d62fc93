#!/bin/sh
# Usage: e2e/compat/packages/fetch.sh DIR
# Makes DIR/root, the files that both sides of the compatibility run get on top of the template "base".
# It runs no test. `tools/run.sh where compat` calls it, with Python, uv and Node on PATH.
set -eu
umask 022

fsnotify=github.com/fsnotify/fsnotify@v1.10.1

pins=$(realpath "$(dirname "$0")")
mkdir -p "$1/root/opt/compat" "$1/downloads"
cd "$1/root/opt/compat"
downloads=../../../downloads

# The tests come from the source packages. The code that they test comes from the wheels of the same
# versions, which fit the Python of "base", so nothing needs a C compiler.
uv pip install --quiet --no-deps --link-mode copy --python python3 --target python \
	--requirement "$pins/projects.txt" --requirement "$pins/requirements.txt"
python3 -m pip download --quiet --no-deps --no-binary click,pexpect,psutil,tornado --dest $downloads --requirement "$pins/projects.txt"
for project in click pexpect psutil tornado; do
	mkdir $project
	tar --extract --no-same-owner --strip-components 1 --directory $project --file $downloads/$project-*.tar.gz
done
rm -r psutil/psutil

# Node's libraries lie beside it. Only the C library is that of "base".
node=$(command -v node)
mkdir bin lib
cp "$node" bin
ldd "$node" | awk -v prefix="${node%/bin/node}/" 'index($3, prefix) == 1 { print $3 }' | xargs cp --target-directory lib
cp "$pins/package.json" "$pins/package-lock.json" $downloads
npm ci --prefix $downloads --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel error
cp -R $downloads/node_modules/lockfile lockfile
mv $downloads/node_modules lockfile

go mod download -C / $fsnotify
cp -R --no-preserve=mode "$(go env GOMODCACHE)/$fsnotify" fsnotify
CGO_ENABLED=0 go test -C fsnotify -c -vet=off -buildvcs=false -o fsnotify.test .

rm -r $downloads
