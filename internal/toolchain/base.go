package toolchain

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

const systemPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// BaseEnv is the environment of commands in the template "base".
var BaseEnv = []string{systemPath, "LANG=C.UTF-8"}

var basePackages = []string{
	"bash", "ca-certificates", "curl", "git", "iproute2", "passwd", "procps", "sudo",
	"python3", "python-is-python3", "python3-pip", "python3-pytest",
}

//go:embed base.sh
var baseScript string

// enterScript runs a shell in the root $1, with just the devices that package scripts need.
const enterScript = `set -eu
root=$1
shift
mount -t proc proc "$root/proc"
mount -t tmpfs tmpfs "$root/dev"
for device in null zero random urandom; do
	touch "$root/dev/$device"
	mount --bind "/dev/$device" "$root/dev/$device"
done
ln -s /proc/self/fd "$root/dev/fd"
exec chroot "$root" /bin/sh "$@"`

func (c Cache) baseKey() string {
	return recipeKey("base", append([]string{baseScript, c.BaseImage}, basePackages...)...)
}

// FindBaseRoot returns the root of the template "base", or ErrMissing. It installs nothing.
func (c Cache) FindBaseRoot() (string, error) { return c.find(c.baseKey(), "root") }

// BaseRoot is FindBaseRoot, except that it makes a missing root: from BaseImage if that is set,
// else from the host's Debian sources, else from Debian's public image.
func (c Cache) BaseRoot(ctx context.Context) (string, error) {
	root, err := c.Ensure(ctx, c.baseKey(), "root", func(dir, scratch string) error {
		if os.Geteuid() != 0 {
			return errors.New("its files must belong to root: run this as root")
		}
		// The root has setuid programs that get no updates. Keep the host's other users from them.
		if err := os.Chmod(dir, 0o700); err != nil {
			return err
		}
		root := filepath.Join(dir, "root")
		if err := errors.Join(os.Mkdir(root, 0o755), os.Chmod(root, 0o755)); err != nil {
			return err
		}
		aptConf, err := hostAptConf(ctx)
		if err != nil {
			return err
		}
		if c.BaseImage == "" {
			if err := c.bootstrap(ctx, root, scratch, aptConf); err == nil {
				return provisionRoot(ctx, root, aptConf, nil)
			} else if !errors.Is(err, errNoDebian) {
				return err
			}
		}
		if err := c.pull(ctx, cmp.Or(c.BaseImage, debianImage), root); err != nil {
			return err
		}
		c.say("Installing Python, pytest, git and the rest in it")
		return provisionRoot(ctx, root, aptConf, basePackages)
	})
	if err != nil {
		return "", fmt.Errorf("cannot make the base root: %w", err)
	}
	return root, nil
}

// provisionRoot copies the host's network settings into root and runs baseScript, which removes them at its end.
func provisionRoot(ctx context.Context, root, aptConf string, install []string) error {
	dir, err := os.OpenRoot(root)
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := dir.WriteFile("etc/apt/apt.conf.d/99paddock-host", []byte(aptConf), 0o644); err != nil {
		return fmt.Errorf("not a Debian root with apt: %w", err)
	}
	for _, name := range []string{"etc/hosts", "etc/resolv.conf"} {
		text, err := os.ReadFile("/" + name)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if err := errors.Join(dir.RemoveAll(name), dir.WriteFile(name, text, 0o644), dir.Chmod(name, 0o644)); err != nil {
			return err
		}
	}
	// A template holds no device nodes: the runtime supplies /dev.
	for _, name := range []string{"dev", "proc"} {
		if err := errors.Join(dir.RemoveAll(name), dir.Mkdir(name, 0o755), dir.Chmod(name, 0o755)); err != nil {
			return err
		}
	}
	args := slices.Concat([]string{"-c", enterScript, "sh", root, "-c", baseScript, "base.sh"}, install)
	cmd := isolated(ctx, "/bin/sh", args...)
	cmd.Env = installEnv()
	return run(ctx, cmd)
}

// installEnv passes on only the host's proxies, since package scripts obey many other variables.
func installEnv() []string {
	env := []string{systemPath, "LC_ALL=C.UTF-8", "DEBIAN_FRONTEND=noninteractive"}
	for _, name := range []string{"http_proxy", "https_proxy", "no_proxy"} {
		if value, ok := os.LookupEnv(name); ok {
			env = append(env, name+"="+value)
		}
	}
	return env
}

// bootstrap installs the host's release of Debian, with basePackages, in root.
// It returns errNoDebian before it has touched root.
func (c Cache) bootstrap(ctx context.Context, root, scratch, aptConf string) error {
	codename, err := hostCodename()
	if err != nil {
		return err
	}
	c.say("Bootstrapping the base root (Debian %s) from this host's apt sources (about a minute)", codename)

	apt := privateApt{dir: scratch}
	sources, err := apt.debianSources(ctx, codename)
	if err != nil {
		return err
	}
	mmdebstrap, err := apt.mmdebstrap(ctx)
	if err != nil {
		return err
	}
	// These go in files because they may hold passwords, which every user could read in arguments.
	aptConf += `Dir::Etc::netrc "/etc/apt/auth.conf";
Dir::Etc::netrcparts "/etc/apt/auth.conf.d";
APT::Sandbox::User "root";
`
	confFile, sourcesFile := filepath.Join(scratch, "apt.conf"), filepath.Join(scratch, "debian.list")
	if err := errors.Join(os.WriteFile(confFile, []byte(aptConf), 0o600), os.WriteFile(sourcesFile, []byte(sources), 0o600)); err != nil {
		return err
	}
	cmd := isolated(ctx, mmdebstrap, "--mode=root", "--variant=apt", "--format=directory", "--aptopt="+confFile,
		"--include="+strings.Join(basePackages, ","), codename, root, sourcesFile)
	cmd.Env = installEnv()
	return run(ctx, cmd)
}

// mmdebstrap returns the host's copy of that Perl script, or else unpacks one without installing it.
func (a privateApt) mmdebstrap(ctx context.Context) (string, error) {
	if path, err := exec.LookPath("mmdebstrap"); err == nil {
		return path, nil
	}
	if _, err := a.get(ctx, "download", "mmdebstrap"); err != nil {
		return "", err
	}
	if _, err := a.run(ctx, "/bin/sh", "-c", "dpkg-deb --extract mmdebstrap_*.deb mmdebstrap"); err != nil {
		return "", err
	}
	path := filepath.Join(a.dir, "mmdebstrap/usr/bin/mmdebstrap")
	if run(ctx, command(ctx, path, "--version")) == nil {
		return path, nil
	}
	// The smallest hosts have perl-base alone, which lacks modules that the script needs.
	if _, err := a.get(ctx, "install", "--yes", "--no-install-recommends", "perl"); err != nil {
		return "", fmt.Errorf("install perl, which mmdebstrap needs: %w", err)
	}
	return path, nil
}

const debianImage = "debian:bookworm-slim"

// pull unpacks an image in root.
func (c Cache) pull(ctx context.Context, reference, root string) error {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return fmt.Errorf("PADDOCK_BASE_IMAGE: %w", err)
	}
	c.say("Pulling %s for the base root", reference)
	img, err := remote.Image(ref, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain),
		remote.WithPlatform(v1.Platform{OS: "linux", Architecture: runtime.GOARCH}))
	if err != nil {
		return fmt.Errorf("pull %s (PADDOCK_BASE_IMAGE names another copy): %w", reference, err)
	}
	files := mutate.Extract(img)
	defer files.Close()
	// With --ignore-zeros tar reads to the very end, where a layer's wrong digest is reported.
	cmd := command(ctx, "tar", "--extract", "--file=-", "--ignore-zeros", "--numeric-owner", "--preserve-permissions",
		"--anchored", "--exclude=dev/*", "--directory", root)
	cmd.Stdin = files
	if err := run(ctx, cmd); err != nil {
		return fmt.Errorf("unpack %s: %w", reference, err)
	}
	return nil
}
