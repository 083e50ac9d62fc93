package procstat_test

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/procstat"
)

func TestFieldsAreCountedFromTheEndOfTheName(t *testing.T) {
	dir, text := t.TempDir(), "1 (a) R (b) Z"
	_, err := procstat.Read(dir)
	require.ErrorIs(t, err, os.ErrNotExist)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "stat"), []byte(text), 0o600))
	_, err = procstat.Read(dir)
	require.ErrorContains(t, err, "too few fields")

	for field := 4; field <= 52; field++ {
		text += " " + strconv.Itoa(field)
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "stat"), []byte(text+"\n"), 0o600))
	stat, err := procstat.Read(dir)
	require.NoError(t, err)
	require.Equal(t, procstat.Stat{
		PID: 1, Program: "a) R (b", State: 'Z', Parent: 4, ChildFaults: 11, UserTicks: 14, Threads: 20, Started: 22, Exit: 52,
	}, stat)

	stat, err = procstat.Read("/proc/self")
	require.NoError(t, err)
	require.Equal(t, []int{os.Getpid(), os.Getppid()}, []int{stat.PID, stat.Parent})
}
