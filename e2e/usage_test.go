package e2e_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/usage"
)

// The cluster is private, so that every count is this test's own.
func TestUsageAndMetrics(t *testing.T) {
	t.Parallel()
	c, ctx, began := private(t, devcluster.Config{Slots: 2}), t.Context(), time.Now()
	s := c.lease(t, api.LeaseRequest{Labels: map[string]string{"run": "\x1b[2Jseven"}})
	var commandsCPU float64
	work := func() {
		commandsCPU += float64(s.exec(t, script("i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done")).CPUMS) / 1000
	}
	work()
	s.reset(t)
	work()
	s.exec(t, script("getent hosts forbidden.test"))
	s.pause(t)
	s.resume(t)
	work()
	asleep := func(t *assert.CollectT) {
		require.Contains(t, c.scrape(t, c.nodeMetrics()), `paddock_slots{state="standby"} 1`)
	}
	eventually(t, asleep)

	t.Run("metrics", func(t *testing.T) { checkMetrics(t, c) })

	require.NoError(t, syscall.Kill(pluginPID(t, c), syscall.SIGKILL))
	work()
	eventually(t, asleep) // the dead driver may not have written down the first time
	require.NoError(t, c.API.Release(ctx, s.ID))
	took := time.Since(began).Seconds()

	var stays api.Consumption
	records, _ := c.trajectory(t, s.ID)
	for _, record := range records {
		if record.Usage != nil {
			stays.Add(*record.Usage)
		}
	}
	require.Equal(t, [2]int64{1, 1}, [2]int64{stays.Leases, stays.Resets})
	require.GreaterOrEqual(t, stays.CPUSeconds, commandsCPU)
	require.Less(t, stays.SlotSeconds, took)
	require.Positive(t, stays.StandbySeconds)
	require.Less(t, stays.StandbySeconds, stays.SlotSeconds)
	require.Positive(t, stays.MemoryGiBSeconds)
	eventually(t, func(t *assert.CollectT) {
		report, err := c.API.SumUsage(ctx, api.UsageQuery{Since: began, Lease: s.ID})
		require.NoError(t, err)
		require.Len(t, report.Rows, 1)
		used := report.Rows[0].Used
		require.InDeltaSlice(t, []float64{stays.CPUSeconds, stays.SlotSeconds, stays.MemoryGiBSeconds}, []float64{used.CPUSeconds, used.SlotSeconds, used.MemoryGiBSeconds}, 1e-6)
	})

	prices := filepath.Join(t.TempDir(), "prices.json")
	require.NoError(t, os.WriteFile(prices, []byte(`{"pools": {"default": {"slot_hour": 3600}}}`), 0o600))
	var bill struct{ Rows []usage.Line }
	require.NoError(t, json.Unmarshal([]byte(c.must(t, "paddock", "usage", "--json", "--by", "tenant", "--by", "label:run", "--prices", prices)), &bill))
	require.Len(t, bill.Rows, 3, "the lease, those with no label, and the slots with no lease")
	require.InEpsilon(t, stays.SlotSeconds/2*1e6, *bill.Rows[0].CostPerMillion, 1e-6)
	require.InDelta(t, 1, *bill.Rows[2].IdleShare, 1e-9)
	table := c.must(t, "paddock", "usage", "--since", "1d", "--by", "label:run", "--slot-hour", "0.02")
	require.Regexp(t, `(?s)^RUN +TRAJECTORIES.*PER-MILLION\n\\x1b\[2Jseven +2 .*\n\(unleased\) +0 .*\nTOTAL +4 `, table)
	t.Log(table)

	require.NoError(t, os.WriteFile(prices, []byte(`{"default": {"slot": 1}}`), 0o600))
	for want, args := range map[string][]string{
		"label:KEY": {"--by", "colour"}, "7d": {"--since", "soon"}, "after until": {"--since", "1h", "--until", "3h"},
		"slot_hour": {"--slot-hour", "-1"}, "prices.json": {"--prices", prices}, "tenant": {"--tenant", "../x"},
	} {
		out := c.try(t, "paddock", append([]string{"usage"}, args...)...)
		require.NotZero(t, out.Code, args)
		require.Contains(t, out.Stderr, want)
	}
}
