package toolchain

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const debianKeyring = "/usr/share/keyrings/debian-archive-keyring.gpg"

// errNoDebian covers Ubuntu too: it has apt, but "base" must be Debian on every host.
var errNoDebian = errors.New("this host has no Debian apt sources")

var (
	debianID     = regexp.MustCompile(`(?m)^ID="?debian"?$`)
	codenameLine = regexp.MustCompile(`(?m)^VERSION_CODENAME="?([a-z]+)"?$`)
	// transportLine matches the settings that apt needs to reach a mirror, and no hook or preference.
	transportLine = regexp.MustCompile(`(?mi)^Acquire::(https?::|Check-Date |Check-Valid-Until |ForceIPv[46] |Retries ).*\n`)
)

// hostAptConf returns the part of the host's apt configuration that concerns the network.
func hostAptConf(ctx context.Context) (string, error) {
	dump, err := output(ctx, command(ctx, "apt-config", "dump", "--no-empty"))
	if err != nil && !errors.Is(err, exec.ErrNotFound) {
		return "", err
	}
	return strings.Join(transportLine.FindAllString(dump, -1), ""), nil
}

// codenameOf returns the release of Debian that an os-release file names, or errNoDebian.
func codenameOf(osRelease string) (string, error) {
	release, _ := os.ReadFile(osRelease) // a system without one is not Debian
	match := codenameLine.FindSubmatch(release)
	if match == nil || !debianID.Match(release) {
		return "", errNoDebian
	}
	return string(match[1]), nil
}

func hostCodename() (string, error) {
	if _, err := exec.LookPath("apt-get"); err != nil {
		return "", errNoDebian
	}
	return codenameOf("/etc/os-release")
}

// privateApt is an apt with package lists of its own, in dir. The host's may be stale or
// empty, and Paddock must not change them.
type privateApt struct {
	dir     string
	root    string   // a Debian root whose programs run in place of the host's, if set
	conf    string   // more settings
	options []string // more arguments for every apt-get
}

// borrowScript runs a command in a throwaway overlay of the root $1, which shares the current directory.
const borrowScript = `set -eu
dir=$PWD
mkdir -p borrowed
mount -t tmpfs tmpfs borrowed
cd borrowed
mkdir lower upper work root
mount --bind "$1" lower
shift
mount --no-canonicalize -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work root
mkdir -p "root$dir"
mount --bind "$dir" "root$dir"
mount --bind /dev root/dev
for file in /etc/hosts /etc/resolv.conf; do
	if [ -e "$file" ]; then cat "$file" >"root$file"; fi
done
exec chroot root env -C "$dir" "$@"`

// run runs one of Debian's programs in a.dir, and returns its stdout.
func (a privateApt) run(ctx context.Context, name string, args ...string) (string, error) {
	cmd := command(ctx, name, args...)
	if a.root != "" {
		cmd = isolated(ctx, "/bin/sh", slices.Concat([]string{"-c", borrowScript, "sh", a.root, name}, args)...)
		cmd.Env = append(installEnv(), "PWD="+a.dir)
	}
	cmd.Dir = a.dir
	return output(ctx, cmd)
}

func (a privateApt) confFile() string { return filepath.Join(a.dir, "private.conf") }

func (a privateApt) get(ctx context.Context, args ...string) (string, error) {
	return a.run(ctx, "apt-get", slices.Concat([]string{
		"-q", "-c", a.confFile(),
		"-o", "Dir::State::lists=" + filepath.Join(a.dir, "lists"),
		"-o", "Dir::Cache=" + a.dir,
		"-o", "APT::Sandbox::User=root",
	}, a.options, args)...)
}

// debianSources returns, as a sources.list, the host's sources that Debian publishes for codename.
func (a privateApt) debianSources(ctx context.Context, codename string) (string, error) {
	const conf = `#clear APT::Update;
Acquire::Languages "none";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
`
	if err := errors.Join(
		os.MkdirAll(filepath.Join(a.dir, "lists", "partial"), 0o755),
		os.WriteFile(a.confFile(), []byte(conf+a.conf), 0o600),
	); err != nil {
		return "", err
	}
	// One broken third-party source fails the whole update, which matters only if no Debian source is left.
	report, updateErr := a.get(ctx, "update")
	targets, err := a.get(ctx, "indextargets", "--format", "$(ORIGIN)\t$(CODENAME)\t$(COMPONENT)\t$(REPO_URI)", "Identifier: Packages")
	if err != nil {
		return "", err
	}
	var sources []string
	for line := range strings.Lines(targets) {
		f := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		if len(f) != 4 || f[0] != "Debian" || f[2] != "main" {
			continue
		}
		source := fmt.Sprintf("deb [signed-by=%s] %s %s main\n", debianKeyring, f[3], f[1])
		if slices.Contains([]string{codename, codename + "-updates", codename + "-security"}, f[1]) && !slices.Contains(sources, source) {
			sources = append(sources, source)
		}
	}
	if len(sources) == 0 {
		if updateErr == nil {
			updateErr = errors.New(lastLines(report))
		}
		return "", fmt.Errorf("no apt source of this host served Debian %s; mend them, or set PADDOCK_BASE_IMAGE to pull an image: %w", codename, updateErr)
	}
	return strings.Join(sources, ""), nil
}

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
