package jail_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/jail"
)

func file(t *testing.T, mode os.FileMode, flag int) *os.File {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, errors.Join(os.WriteFile(path, nil, mode), os.Chmod(path, mode)))
	f, err := os.OpenFile(path, flag, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func newJail(t *testing.T, script string) *jail.Jail {
	return &jail.Jail{
		Root: "/", Dir: t.TempDir(), Args: []string{"/usr/bin/env", "PATH=/usr/bin", "sh", "-c", script},
		Output: file(t, 0o600, os.O_WRONLY), MaxFileBytes: 1 << 20,
	}
}

// run returns what a cell's program printed, and its pid.
func run(t *testing.T, c *jail.Jail, admission error) (string, int) {
	defer c.Close()
	p, err := c.Start(func(*pidfd.Process) error { return admission })
	require.Equal(t, admission, err)
	defer p.Close()
	require.NoError(t, p.Wait(t.Context()))
	output, err := os.ReadFile(c.Output.Name())
	require.NoError(t, err)
	return strings.TrimSpace(string(output)), p.Identity().PID
}

func TestProgramIsAloneAndPowerless(t *testing.T) {
	t.Setenv("JAIL_TEST_SECRET", "x")
	leaked, err := unix.FcntlInt(file(t, 0o600, os.O_RDONLY).Fd(), unix.F_DUPFD, 100)
	require.NoError(t, err)
	defer unix.Close(leaked)

	for script, want := range map[string]string{
		`echo $$ /proc/[0-9]*`:                                     "1 /proc/1",
		`echo /dev/* /files/* /etc/[!l]*`:                          "/dev/null /files/* /etc/[!l]*",
		`ls / | grep -vx 'lib.*' | xargs`:                          "dev etc files proc usr",
		`sed -n 's/:.*//p' /proc/1/net/dev`:                        "lo",
		`uname -n; echo $JAIL_TEST_SECRET`:                         "jail",
		`echo /proc/1/fd/??*`:                                      "/proc/1/fd/??*",
		`grep -c '^[^ ]* [^ ]* [^ ]* rw' /proc/1/mounts`:           "0",
		`grep -cE '^Cap...:.0{16}$|^NoNewPrivs:.1' /proc/1/status`: "6",
	} {
		got, _ := run(t, newJail(t, script), nil)
		require.Equal(t, want, got, script)
	}

	got, pid := run(t, newJail(t, "id -u; id -G; readlink /proc/1/ns/*"), nil)
	require.True(t, strings.HasPrefix(got, fmt.Sprintf("%d\n%[1]d\n", 0x7000_0000+pid)), got)
	for _, kind := range []string{"cgroup", "ipc", "mnt", "net", "pid", "uts"} {
		ours, err := os.Readlink("/proc/thread-self/ns/" + kind)
		require.NoError(t, err)
		require.Contains(t, got, kind+":[")
		require.NotContains(t, got, ours)
	}
}

func TestOnlyGivenFilesCanBeWrittenAndOnlySoFar(t *testing.T) {
	shown, given := file(t, 0o644, os.O_RDONLY), file(t, 0o600, os.O_RDONLY)
	c := newJail(t, "cat /files/shown && echo read; echo x >/files/shown; head -c 2M /dev/zero >/files/given")
	c.Devices = []string{"/dev/zero"}
	require.Equal(t, "/files/shown", c.Show("shown", shown))
	c.Give("given", given)
	output, _ := run(t, c, nil)
	require.Contains(t, output, "read\n")
	require.Contains(t, output, "/files/shown: Permission denied")
	info, err := os.Stat(given.Name())
	require.NoError(t, err)
	require.Equal(t, c.MaxFileBytes, info.Size())
}

func TestProgramThatIsNotAdmittedNeverRuns(t *testing.T) {
	output, _ := run(t, newJail(t, "echo ran"), errors.New("no room"))
	require.Equal(t, "make the jail: read the order: EOF", output)
}

func TestProgramOutsideUsr(t *testing.T) {
	prefix := t.TempDir()
	for name, text := range map[string]string{"bin/tool": "#!/usr/bin/env sh\necho " + prefix + "/*/*\n", "share/data": "", "private/key": ""} {
		path := filepath.Join(prefix, name)
		require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o755)))
	}
	c := newJail(t, "")
	c.Args = []string{prefix + "/bin/tool"}
	output, _ := run(t, c, nil)
	require.Equal(t, prefix+"/bin/tool "+prefix+"/share/data", output)

	c = newJail(t, "")
	c.Args = []string{prefix + "/bin/missing"}
	output, _ = run(t, c, nil)
	require.Contains(t, output, "/bin/missing: no such file")
}
