package toolchain

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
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
