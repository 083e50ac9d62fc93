package driver_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
)

func TestASpareThatDiesIsReported(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var allocDir string
	r.addSlots(t, 1, func(spec *driver.TaskSpec) { allocDir = spec.AllocDir })
	eventually(t, func(c *assert.CollectT) {
		pools, err := r.api.Pools(t.Context())
		require.NoError(c, err)
		require.Equal(c, 1, pools[0].Warm)
	})
	text, err := os.ReadFile(r.stateFiles(t, sandboxRecords)[0])
	require.NoError(t, err)
	var record struct{ Sentry struct{ PID int } }
	require.NoError(t, json.Unmarshal(text, &record))
	require.Positive(t, record.Sentry.PID)
	require.NoError(t, syscall.Kill(record.Sentry.PID, syscall.SIGKILL))

	eventually(t, func(c *assert.CollectT) {
		log, err := os.ReadFile(filepath.Join(allocDir, "alloc", "logs", "slot.stdout.0"))
		require.NoError(c, err)
		require.Contains(c, string(log), "The slot is not warm: a spare died")
	})
	r.requireSound(t, r.lease(t, api.LeaseRequest{}))
}
