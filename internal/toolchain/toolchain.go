// Package toolchain finds or gets what a local cluster runs on: Nomad, Consul,
// Vault, QEMU, a guest kernel and the root of the template "base". What it
// gets is cached per user, and any number of processes may ask at once.
package toolchain

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"
)

// ErrMissing is wrapped by the Find methods when something is not on this host yet.
var ErrMissing = errors.New("not installed")

// Cache says where things are kept and where they come from. The zero value is the per-user
// cache with the public sources, and is silent.
type Cache struct {
	Dir         string    // default: "paddock" in the user's cache directory
	Runsc       string    // a runsc to use in place of paddock-sentry
	HostQEMU    string    // a QEMU of the host's to use in place of Debian's
	KernelDir   string    // a kernel directory to use in place of Debian's cloud kernel
	ReleasesURL string    // a mirror of HashiCorp's release site
	ReleasesKey string    // the armored PGP key that signs the releases; default: HashiCorp's
	BaseImage   string    // a Debian image to make the base root from, in place of the host's apt sources
	Progress    io.Writer // told of anything that takes a while
}

// FromEnv returns the cache that the PADDOCK_* settings describe, with progress on stderr.
func FromEnv() Cache {
	return Cache{
		Dir:         os.Getenv("PADDOCK_CACHE"),
		Runsc:       os.Getenv("PADDOCK_RUNSC"),
		HostQEMU:    os.Getenv("PADDOCK_QEMU"),
		KernelDir:   os.Getenv("PADDOCK_KERNEL"),
		ReleasesURL: os.Getenv("PADDOCK_RELEASES_URL"),
		BaseImage:   os.Getenv("PADDOCK_BASE_IMAGE"),
		Progress:    os.Stderr,
	}
}

// Path returns the absolute path of the cache's directory, which need not exist.
func (c Cache) Path() (string, error) {
	if c.Dir != "" {
		return filepath.Abs(c.Dir)
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", errors.New("this user has no cache directory: set HOME or PADDOCK_CACHE")
	}
	return filepath.Join(dir, "paddock"), nil
}

// BaseRoot returns the unpacked root of the template "base", and makes it first if need be.
// Every caller shares the directory, so none may change it.
func BaseRoot(ctx context.Context) (string, error) { return FromEnv().BaseRoot(ctx) }

// layout is the version of the cache's own format. An entry is a directory layout/KEY, which
// appears by rename once it is whole and never changes after that.
const layout = "v1"

// find returns the path of a file in a finished entry, or ErrMissing.
func (c Cache) find(key, file string) (string, error) {
	top, err := c.Path()
	if err != nil {
		return "", err
	}
	path := filepath.Join(top, layout, key, file)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return "", ErrMissing
	} else if err != nil {
		return "", fmt.Errorf("read the cache (PADDOCK_CACHE moves it): %w", err)
	}
	return path, nil
}

// Ensure returns the path of a file in the entry key. If the entry is missing, fill makes its contents
// in dir, and may keep temporary files in scratch. One process at a time may fill a key.
func (c Cache) Ensure(ctx context.Context, key, file string, fill func(dir, scratch string) error) (string, error) {
	if path, err := c.find(key, file); !errors.Is(err, ErrMissing) {
		return path, err
	}
	top, err := c.Path()
	if err != nil {
		return "", err
	}
	entry := filepath.Join(top, layout, key)
	if err := os.MkdirAll(filepath.Dir(entry), 0o755); err != nil {
		return "", fmt.Errorf("make the cache (PADDOCK_CACHE moves it): %w", err)
	}
	held, err := c.lock(ctx, entry)
	if err != nil {
		return "", err
	}
	defer held.Close()
	if path, err := c.find(key, file); !errors.Is(err, ErrMissing) {
		return path, err
	}

	// Either may be there: the work of a process that was killed, or an entry that lost its file.
	partial := entry + ".partial"
	if err := errors.Join(os.RemoveAll(partial), os.RemoveAll(entry)); err != nil {
		return "", err
	}
	defer os.RemoveAll(partial)
	dir, scratch := filepath.Join(partial, "entry"), filepath.Join(partial, "scratch")
	if err := errors.Join(os.Mkdir(partial, 0o755), os.Mkdir(dir, 0o755), os.Mkdir(scratch, 0o755)); err != nil {
		return "", err
	}
	if err := fill(dir, scratch); err != nil {
		return "", err
	}
	if err := os.Rename(dir, entry); err != nil {
		return "", err
	}
	return c.find(key, file)
}

// lock holds an entry until the lock is closed.
func (c Cache) lock(ctx context.Context, entry string) (*flock.Flock, error) {
	lock := flock.New(entry+".lock", flock.SetFlag(os.O_CREATE|os.O_RDWR), flock.SetPermissions(0o644))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("lock the cache (PADDOCK_CACHE moves it): %w", err)
	}
	if !locked {
		c.say("Waiting for another process to get %s", filepath.Base(entry))
		if _, err := lock.TryLockContext(ctx, 100*time.Millisecond); err != nil {
			return nil, fmt.Errorf("wait for %s: %w", lock, err)
		}
	}
	return lock, nil
}

func (c Cache) say(format string, args ...any) {
	if c.Progress != nil {
		fmt.Fprintf(c.Progress, format+"\n", args...)
	}
}

// recipeKey names an entry that has no version by everything that goes into it.
func recipeKey(name string, recipe ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", recipe))
	return fmt.Sprintf("%s-%x", name, sum[:6])
}

// command prepares a program that ends, with its process group, when ctx does.
func command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

// isolated is command with mount and PID namespaces of its own, so that however the program
// ends it leaves no mount and no process.
func isolated(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := command(ctx, name, args...)
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWPID
	cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	return cmd
}

// output runs cmd and returns its stdout. An error carries the last lines that it printed.
func output(ctx context.Context, cmd *exec.Cmd) (string, error) {
	// Pdeathsig fires when the starting thread ends, so this goroutine must keep its thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if err == nil {
		return stdout.String(), nil
	}
	name := filepath.Base(cmd.Path)
	if ctx.Err() != nil {
		return "", fmt.Errorf("%s: %w", name, ctx.Err())
	}
	return "", fmt.Errorf("%s: %w%s%s", name, err, lastLines(stdout.String()), lastLines(stderr.String()))
}

func run(ctx context.Context, cmd *exec.Cmd) error {
	_, err := output(ctx, cmd)
	return err
}

// lastLines returns the end of text, each line indented on a new line.
func lastLines(text string) string {
	lines := strings.FieldsFunc(text, func(r rune) bool { return r == '\n' || r == '\r' })
	var b strings.Builder
	for _, line := range lines[max(0, len(lines)-12):] {
		b.WriteString("\n    " + line)
	}
	return b.String()
}
