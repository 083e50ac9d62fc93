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
