package toolchain

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// archiveRelease is where QEMU and the kernel come from, whatever the host runs.
const archiveRelease = "bookworm"

// openArchive returns an apt that downloads packages of archiveRelease for x86-64, and checks each against
// Debian's signature. None is installed, and none of their scripts runs. It reaches Debian through the
// host's mirrors, or where there are none, through the base root's.
func (c Cache) openArchive(ctx context.Context, scratch string, backports bool) (*privateApt, error) {
	apt := &privateApt{dir: scratch}
	codename, err := hostCodename()
	if errors.Is(err, errNoDebian) || c.BaseImage != "" {
		if apt.root, err = c.BaseRoot(ctx); err != nil {
			return nil, err
		}
		if apt.conf, err = hostAptConf(ctx); err != nil {
			return nil, err
		}
		codename, err = codenameOf(filepath.Join(apt.root, "usr/lib/os-release"))
	}
	if err != nil {
		return nil, err
	}
	theirs, err := apt.debianSources(ctx, codename)
	if err != nil {
		return nil, err
	}
	var sources strings.Builder
	for line := range strings.Lines(theirs) {
		cut := strings.LastIndex(line, " "+codename)
		mirror, suffix := line[:cut], line[cut+1+len(codename):]
		fmt.Fprintf(&sources, "%s %s%s", mirror, archiveRelease, suffix)
		if backports && suffix == " main\n" {
			fmt.Fprintf(&sources, "%s %s-backports main\n", mirror, archiveRelease)
		}
	}
	list, emptyFile, emptyDir := filepath.Join(scratch, "debian.list"), filepath.Join(scratch, "empty"), filepath.Join(scratch, "empty.d")
	if err := errors.Join(
		os.WriteFile(list, []byte(sources.String()), 0o600),
		os.WriteFile(emptyFile, nil, 0o600),
		os.Mkdir(emptyDir, 0o755),
		os.MkdirAll(filepath.Join(scratch, "archives", "partial"), 0o755),
	); err != nil {
		return nil, err
	}
	// These keep apt from seeing what the host has installed, pinned or listed.
	for _, option := range []string{
		"Dir::Etc::sourcelist=" + list, "Dir::Etc::sourceparts=" + emptyDir,
		"Dir::Etc::preferences=" + emptyFile, "Dir::Etc::preferencesparts=" + emptyDir,
		"Dir::State::status=" + emptyFile, "Dir::State::extended_states=" + emptyFile,
		"Dir::Cache::archives=archives", "Dir::Cache::pkgcache=pkgcache.bin",
		"APT::Default-Release=", "Debug::NoLocking=true",
	} {
		apt.options = append(apt.options, "-o", option)
	}
	_, err = apt.get(ctx, "update", "--error-on=any")
	return apt, err
}

// unpackScript unpacks the packages in archives/ into root/, as a system with a merged /usr has them.
const unpackScript = `set -eu
umask 022
mkdir root root/dev root/proc root/tmp
for dir in bin sbin lib lib64; do
	mkdir -p "root/usr/$dir"
	ln -s "usr/$dir" "root/$dir"
done
for package in archives/*.deb; do
	dpkg-deb --fsys-tarfile "$package" >package.tar
	tar --extract --file=package.tar --directory=root --keep-directory-symlink --no-same-owner --no-same-permissions \
		--exclude=./usr/share/locale --exclude=./usr/share/man
done`

// unpackWithDependencies returns a root that has the packages of a suite, and all that they need to run.
func (a privateApt) unpackWithDependencies(ctx context.Context, suite string, packages ...string) (string, error) {
	args := []string{"install", "--yes", "--download-only", "--no-install-recommends"}
	if suite != archiveRelease {
		args = append(args, "--target-release", suite)
	}
	if _, err := a.get(ctx, append(args, packages...)...); err != nil {
		return "", err
	}
	_, err := a.run(ctx, "/bin/sh", "-c", unpackScript)
	return filepath.Join(a.dir, "root"), err
}

// download returns the path of one package.
func (a privateApt) download(ctx context.Context, name string) (string, error) {
	if _, err := a.get(ctx, "download", "--", name); err != nil {
		return "", err
	}
	entries, err := os.ReadDir(a.dir)
	if err != nil {
		return "", err
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), name+"_") {
			return filepath.Join(a.dir, entry.Name()), nil
		}
	}
	return "", fmt.Errorf("apt downloaded no package %s", name)
}

// unpack returns a root that has the files of one package.
func (a privateApt) unpack(ctx context.Context, name string) (string, error) {
	deb, err := a.download(ctx, name)
	if err != nil {
		return "", err
	}
	root := filepath.Join(a.dir, "root")
	_, err = a.run(ctx, "dpkg-deb", "--extract", deb, root)
	return root, err
}

// DebianProgram returns the program on PATH that has the base name of file, or else takes file out of a
// Debian package. Tests and benchmarks use it for the programs that conda-forge lacks.
func (c Cache) DebianProgram(ctx context.Context, pkg, file string) (string, error) {
	name := filepath.Base(file)
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	path, err := c.Ensure(ctx, recipeKey(name, archiveRelease), name, func(dir, scratch string) error {
		c.say("Getting %s from Debian %s", name, archiveRelease)
		debian, err := c.openArchive(ctx, scratch, false)
		if err != nil {
			return err
		}
		root, err := debian.unpack(ctx, pkg)
		if err != nil {
			return err
		}
		return os.Rename(filepath.Join(root, file), filepath.Join(dir, name))
	})
	if err != nil {
		return "", fmt.Errorf("cannot get %s; install it on PATH, or put this right and try again: %w", name, err)
	}
	return path, nil
}
