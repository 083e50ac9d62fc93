package tasklog_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/driver/internal/tasklog"
)

func allocation(t *testing.T) (dir, logs string) {
	dir = t.TempDir()
	logs = filepath.Join(dir, "alloc", "logs")
	require.NoError(t, os.MkdirAll(logs, 0o755))
	return dir, logs
}

func TestLogKeepsItsPlaceAcrossRotationsAndReopenings(t *testing.T) {
	dir, logs := allocation(t)
	random := rand.New(rand.NewPCG(1, 2))
	var all []byte
	for round := 0; len(all) <= (tasklog.Files+1)*tasklog.FileBytes; round++ {
		log, err := tasklog.Open(dir, "task", "stdout")
		require.NoError(t, err)
		require.Equal(t, int64(len(all)), log.Size())
		size := random.IntN(2 * tasklog.FileBytes)
		if round%3 == 0 { // up to the very end of a file
			size = tasklog.FileBytes - len(all)%tasklog.FileBytes
		}
		piece := bytes.Repeat([]byte{byte(round)}, size)
		_, err = log.Write(piece)
		require.NoError(t, err)
		require.NoError(t, log.Close())
		all = append(all, piece...)
	}

	entries, err := os.ReadDir(logs)
	require.NoError(t, err)
	require.Len(t, entries, tasklog.Files)
	last := (len(all) - 1) / tasklog.FileBytes
	for index := last - tasklog.Files + 1; index <= last; index++ {
		file, err := os.ReadFile(filepath.Join(logs, fmt.Sprint("task.stdout.", index)))
		require.NoError(t, err)
		require.True(t, bytes.Equal(all[index*tasklog.FileBytes:min(len(all), (index+1)*tasklog.FileBytes)], file), "file %d", index)
	}
}

func TestLogRefusesWhatATaskPlanted(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "outside")
	for name, plant := range map[string]func(path string) error{
		"a link out of the allocation": func(path string) error { return os.Symlink(outside, path) },
		"a FIFO":                       func(path string) error { return syscall.Mkfifo(path, 0o600) },
	} {
		dir, logs := allocation(t)
		require.NoError(t, plant(filepath.Join(logs, "task.stdout.0")))
		_, err := tasklog.Open(dir, "task", "stdout")
		require.Error(t, err, name)
	}
	require.NoFileExists(t, outside)
}
