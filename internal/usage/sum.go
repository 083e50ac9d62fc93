package usage

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
)

const (
	// MaxRows bounds a report, and so the memory that a sum takes.
	MaxRows = 100_000

	readsAtOnce = 16
)

// Sum answers a valid query that names its tenant.
func (a Archive) Sum(ctx context.Context, q api.UsageQuery) (api.UsageReport, error) {
	report := api.UsageReport{Rows: []api.UsageRow{}}
	report.Since, report.Until = period(q)
	paths, err := a.batches(ctx, q.Tenant, report.Since, report.Until)
	if err != nil {
		return report, err
	}
	var mu sync.Mutex
	rows := map[string]*api.UsageRow{}
	add := func(r Record) error {
		if !selects(q, r.Subject) {
			return nil
		}
		row := rowOf(q.By, r.Subject)
		key := keyOf(q.By, row)
		mu.Lock()
		defer mu.Unlock()
		if rows[key] == nil {
			if len(rows) == MaxRows {
				return api.Errorf(api.CodeTooLarge, "the sum has more than %d rows; select less, or sum by less", MaxRows)
			}
			rows[key] = &row
		}
		rows[key].Used.Add(r.Consumption)
		return nil
	}
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(readsAtOnce)
	for _, path := range paths {
		reads.Go(func() error {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			return a.read(ctx, path, add)
		})
	}
	if err := reads.Wait(); err != nil {
		return report, err
	}
	for _, key := range slices.Sorted(maps.Keys(rows)) {
		report.Rows = append(report.Rows, *rows[key])
	}
	return report, nil
}

// period widens the query's to whole hours.
func period(q api.UsageQuery) (since, until time.Time) {
	until = q.Until
	if until.IsZero() {
		until = time.Now()
	}
	until = until.Add(time.Hour - 1).Truncate(time.Hour).UTC()
	if q.Since.IsZero() {
		return until.Add(-24 * time.Hour), until
	}
	return q.Since.Truncate(time.Hour).UTC(), until
}

func selects(q api.UsageQuery, s Subject) bool {
	for key, wanted := range q.Labels {
		if value, has := s.Labels[key]; !has || value != wanted {
			return false
		}
	}
	return (q.Pool == "" || q.Pool == s.Pool) && (q.Lease == "" || q.Lease == s.Lease)
}

// rowOf returns the empty row that a subject's figures go to.
func rowOf(by []string, s Subject) api.UsageRow {
	row := api.UsageRow{Group: make(map[string]string, len(by))}
	for _, name := range by {
		switch {
		case name == api.ByTenant:
			row.Group[name] = s.Tenant
		case name == api.ByPool:
			row.Group[name] = s.Pool
		case s.Lease == "":
			row.Unleased = true
		case name == api.ByLease:
			row.Group[name] = s.Lease
		default:
			if value, has := s.Labels[strings.TrimPrefix(name, api.ByLabel)]; has {
				row.Group[name] = value
			}
		}
	}
	return row
}

// keyOf tells rows apart, and sorts them by their values, with missing ones and then unleased time last. No value holds a NUL.
func keyOf(by []string, row api.UsageRow) string {
	var key strings.Builder
	for _, name := range by {
		if value, has := row.Group[name]; has {
			key.WriteString("a" + value + "\x00")
		} else {
			key.WriteString("b")
		}
	}
	if row.Unleased {
		key.WriteString("u")
	}
	return key.String()
}
