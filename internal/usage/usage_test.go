package usage_test

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/usage"
)

var midnight = time.Date(2030, 2, 1, 0, 0, 0, 0, time.UTC)

// filled has figures that are powers of two, so that a sum tells which records are in it.
func filled(t *testing.T) usage.Archive {
	blobs, err := store.Open(t.Context(), t.TempDir())
	require.NoError(t, err)
	archive := usage.Archive{Store: blobs}
	record := func(hour time.Time, tenant, pool, lease string, labels map[string]string, seconds float64) usage.Record {
		return usage.Record{
			Hour: hour, Node: "n", Subject: usage.Subject{Tenant: tenant, Pool: pool, Lease: lease, Labels: labels},
			Consumption: api.Consumption{CPUSeconds: seconds},
		}
	}
	run := map[string]string{"run": "7"}
	require.NoError(t, archive.Put(t.Context(), "one", []usage.Record{record(midnight.Add(-time.Hour), "red", "p", "a", run, 1)}))
	for range 2 {
		require.NoError(t, archive.Put(t.Context(), "two", []usage.Record{
			record(midnight, "red", "p", "a", run, 2), record(midnight, "red", "q", "b", map[string]string{"run": ""}, 4),
			record(midnight, "red", "q", "c", nil, 8), record(midnight, "red", "p", "", nil, 16), record(midnight, "red/2", "r", "d", run, 32),
		}))
	}
	return archive
}

func sum(t *testing.T, archive usage.Archive, q api.UsageQuery) string {
	if q.Until.IsZero() {
		q.Until = midnight.Add(time.Minute)
	}
	report, err := archive.Sum(t.Context(), q)
	require.NoError(t, err)
	var rows []string
	for _, row := range report.Rows {
		rows = append(rows, strings.TrimPrefix(fmt.Sprint(row.Group), "map")+map[bool]string{true: "unleased"}[row.Unleased]+fmt.Sprint(row.Used.CPUSeconds))
	}
	return strings.Join(rows, " ")
}

func TestSums(t *testing.T) {
	archive := filled(t)
	for want, q := range map[string]api.UsageQuery{
		"[]31":                            {Tenant: "red"},
		"":                                {Tenant: "blue"},
		"[]30":                            {Tenant: "red", Since: midnight.Add(59 * time.Second)},
		"[]1":                             {Tenant: "red", Until: midnight},
		"[]12":                            {Tenant: "red", Pool: "q"},
		"[]3":                             {Tenant: "red", Lease: "a"},
		"[]4":                             {Tenant: "red", Labels: map[string]string{"run": ""}},
		"[pool:p]19 [pool:q]12":           {Tenant: "red", By: []string{"pool"}},
		"[tenant:red]31 [tenant:red/2]32": {Tenant: api.AllTenants, By: []string{"tenant"}},
		"[label:run:]4 [label:run:7]3 []8 []unleased16": {Tenant: "red", By: []string{"label:run"}},
		"[lease:a pool:p]3 [pool:p]unleased16":          {Tenant: "red", Pool: "p", By: []string{"pool", "lease"}},
	} {
		require.Equal(t, want, sum(t, archive, q), "%+v", q)
	}
	require.NoError(t, archive.Expire(t.Context(), midnight.Add(time.Hour)))
	require.Equal(t, "[]62", sum(t, archive, api.UsageQuery{Tenant: api.AllTenants}))
}

func TestASumRefusesWhatItCannotRead(t *testing.T) {
	archive := filled(t)
	for text, want := range map[string]string{`{"version":2,"leases":"many"}`: "upgrade", "{}": "line 1", `{"version":1}` + "\nx": "line 2", `{"vers`: "line 1"} {
		require.NoError(t, archive.Store.PutFile(t.Context(), "usage/red/2030-02-01/00-n-bad.jsonl", strings.NewReader(text)))
		_, err := archive.Sum(t.Context(), api.UsageQuery{Tenant: "red", Until: midnight.Add(time.Hour)})
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, "00-n-bad.jsonl")
	}
}

func TestBill(t *testing.T) {
	const hour = 3600
	rows := []api.UsageRow{
		{Group: map[string]string{"pool": "p", "label:run": "7"}, Used: api.Consumption{
			Leases: 1, Resets: 2, SlotSeconds: 4 * hour, StandbySeconds: hour, CPUSeconds: hour, MemoryGiBSeconds: 2 * hour, StandbyGiBSeconds: hour,
		}},
		{Group: map[string]string{"pool": "gpu", "label:run": "7"}, Used: api.Consumption{Leases: 1, SlotSeconds: hour, CPUSeconds: hour}},
		{Group: map[string]string{"pool": "p"}, Unleased: true, Used: api.Consumption{UnleasedSeconds: 3 * hour}},
	}
	by, gpu := []string{"label:run"}, map[string]usage.Rates{"gpu": {SlotHour: new(1000.0)}}
	lines, total, err := usage.Prices{Default: usage.Rates{SlotHour: new(1.0), CPUHour: new(10.0), GiBHour: new(100.0)}, Pools: gpu}.Bill(by, rows)
	require.NoError(t, err)
	require.Len(t, lines, 2)
	require.InDeltaSlice(t, []float64{1224, 101, 306e6, 1227, 104.0 / 1227, 306.75e6},
		[]float64{*lines[0].Cost, *lines[0].IdleCost, *lines[0].CostPerMillion, *total.Cost, *total.IdleShare, *total.CostPerMillion}, 1e-6)
	require.Nil(t, lines[1].CostPerMillion)

	_, total, err = usage.Prices{}.Bill(by, rows)
	require.NoError(t, err)
	require.Nil(t, total.Cost)
	require.InDelta(t, 0.5, *total.IdleShare, 1e-9)

	_, _, err = usage.Prices{Pools: gpu}.Bill(by, rows)
	require.ErrorContains(t, err, `pool "p" has no price`)
	for _, bad := range []float64{-1, math.NaN(), math.Inf(1)} {
		require.ErrorContains(t, usage.Prices{Pools: map[string]usage.Rates{"p": {CPUHour: &bad}}}.Validate(), "pools.p.cpu_hour")
	}
}
