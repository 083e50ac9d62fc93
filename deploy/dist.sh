#!/bin/sh
# Usage: deploy/dist.sh DIR
# Builds the archives, the .deb and their checksums into DIR, for this machine's architecture.
#
#   VERSION   a semantic version; default: the commit's tag, else one made from the commit
#   QUICK=1   for tests: compiles as `make build` does, and does not compress
set -eu
umask 022
export CGO_ENABLED=0 LC_ALL=C TZ=UTC

module=github.com/paddock-rl/paddock

fail() {
	echo "dist.sh: $*" >&2
	exit 2
}

default_version() {
	next=$(sed -n 's/^const next = "\(.*\)"$/\1/p' internal/version/version.go)
	changed=$(git status --porcelain 2>/dev/null) || { echo "$next" && return; }
	if [ -z "$changed" ] && tag=$(git describe --tags --exact-match --match 'v[0-9]*' 2>/dev/null); then
		echo "${tag#v}"
	else
		echo "$next.$(git log -1 --date=format-local:%Y%m%d%H%M%S --format=%cd+g%h)${changed:+.dirty}"
	fi
}

# modules ARGUMENT... prints the path, version and directory of each module that the packages are built from.
modules() {
	go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Version}} {{.Dir}}{{end}}{{end}}' "$@"
}

licences() {
	echo "Paddock's programs contain these Go modules, unchanged. Their source is at"
	echo "https://proxy.golang.org, by path and version."
	echo "Go $(go env GOVERSION) $(go env GOROOT)" >"$work/modules"
	modules ./cmd/... ./plugins/nomad-driver-paddock >>"$work/modules"
	sort -u "$work/modules" | while read -r path release dir; do
		found=
		for file in "$dir"/LICEN[CS]E* "$dir"/[Ll]icense* "$dir"/COPYING* "$dir"/NOTICE* "$dir"/PATENTS; do
			[ -f "$file" ] || continue
			found=yes
			printf '\n==== %s %s: %s\n\n' "$path" "$release" "${file##*/}"
			cat "$file"
		done
		[ -n "$found" ] || fail "$path has no licence file in $dir"
	done
}

# archive NAME PATH... packs paths of the tree under one directory.
archive() {
	name=$1_${version}_linux_$arch
	shift
	tar --create --directory "$usr" --transform "s,^,$name/,S" --sort=name --mtime "@$SOURCE_DATE_EPOCH" \
		--owner 0 --group 0 --numeric-owner --use-compress-program "$gzip" --file "$work/out/$name.tar.gz" "$@"
}

[ $# = 1 ] || fail "name the directory for the packages"
out=$(realpath -m "$1")
cd "$(dirname "$0")/.."
version=${VERSION:-$(default_version)}
version=${version#v}
case $version in *[!0-9A-Za-z.+-]*) fail "VERSION must be like 1.2.3 or 1.2.3-rc.1, not $version" ;; esac
echo "$version" | grep -Eq '^[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z]+(\.[0-9A-Za-z]+)*)?(\+[0-9A-Za-z]+(\.[0-9A-Za-z]+)*)?$' ||
	fail "VERSION must be like 1.2.3 or 1.2.3-rc.1, not $version"
command -v dpkg-deb >/dev/null || fail "install dpkg, which has dpkg-deb"
arch=$(go env GOARCH)
[ "$(go env GOOS)/$arch" = "linux/$(go env GOHOSTARCH)" ] || fail "build on Linux, on the architecture that the packages are for"
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

trim=-trimpath gzip='gzip -n' deb=xz
[ -z "${QUICK:-}" ] || trim=-trimpath=false gzip='gzip -n -1' deb=none

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' INT TERM HUP
root=$work/root usr=$work/root/usr
doc=$usr/share/doc/paddock
mkdir -p "$work/out" "$root/DEBIAN" "$root/etc/paddock" "$root/var/lib/paddock" \
	"$usr/bin" "$usr/lib/paddock/plugins" "$usr/lib/systemd/system" "$doc"

go build "$trim" -buildvcs=false -ldflags "-s -w -X $module/internal/version.number=$version" -o "$usr/bin/" ./cmd/paddock ./plugins/nomad-driver-paddock
# These get no version. Snapshots need them byte for byte, so they should change only when their code does.
go build "$trim" -buildvcs=false -ldflags "-s -w" -o "$usr/bin/" ./cmd/paddock-guest ./cmd/paddock-init ./cmd/paddock-sentry
mv "$usr/bin/nomad-driver-paddock" "$usr/lib/paddock/plugins/"
install -m 755 deploy/provision.sh "$usr/lib/paddock/"
install -m 644 deploy/systemd/*.service "$usr/lib/systemd/system/"
cp -R --no-preserve=mode README.md CHANGELOG.md SECURITY.md docs jobs deploy/monitoring "$doc/"
install -m 644 LICENSE "$doc/copyright"
licences >"$doc/THIRD_PARTY_LICENSES"

archive paddock bin lib share
archive paddock-cli bin/paddock share/doc/paddock/copyright share/doc/paddock/THIRD_PARTY_LICENSES

# To dpkg, it is "~" that marks a version before a release.
sed -e "s/@VERSION@/$(echo "$version" | tr - '~')/" -e "s/@ARCH@/$arch/" -e "s/@SIZE@/$(du -sk --apparent-size "$usr" | cut -f1)/" \
	deploy/debian/control >"$root/DEBIAN/control"
install -m 755 deploy/debian/postinst deploy/debian/prerm "$root/DEBIAN/"
(cd "$root" && find usr -type f -exec md5sum {} + | sort -k2) >"$root/DEBIAN/md5sums"
dpkg-deb --root-owner-group "-Z$deb" --build "$root" "$work/out/paddock_${version}_$arch.deb" >/dev/null

(cd "$work/out" && sha256sum paddock* >SHA256SUMS)
mkdir -p "$out"
mv "$work"/out/* "$out/"
cat "$out/SHA256SUMS"
