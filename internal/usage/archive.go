// Package usage keeps what leases and pools have used, sums it, and puts prices on it. The store has batches of JSON Lines:
//
//	usage/TENANT/DAY/HH-NODE-ID.jsonl
//
// A batch holds one node's figures within one hour, with a line for each placement of a lease and for each pool.
// The node replaces it as the figures grow, so that no repeat of a write can count anything twice.
package usage

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/trajectory"
)

// Version is the format of the records that this release writes.
const Version = 1

const topFolder = "usage"

// Subject is what a record is about: one placement of a lease on a node or, without Lease, a pool's unleased slots there.
type Subject struct {
	Tenant string            `json:"tenant"`
	Pool   string            `json:"pool"`
	Lease  string            `json:"lease,omitempty"`
	Epoch  uint64            `json:"epoch,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
}

// Record is one line of a batch.
type Record struct {
	Version int       `json:"version"`
	Hour    time.Time `json:"hour"`
	// Node is the id under which Consul knows the node.
	Node string `json:"node"`
	Subject
	api.Consumption
}

// Archive is the usage in a store.
type Archive struct{ Store *store.Store }

// Put writes a batch, in place of any earlier one with that id. Its records must have one Hour and Node.
func (a Archive) Put(ctx context.Context, id string, batch []Record) error {
	files := map[string]*bytes.Buffer{}
	for _, r := range batch {
		name := fmt.Sprintf("%s/%s-%s-%s.jsonl", folderOf(r.Tenant), r.Hour.UTC().Format(time.DateOnly+"/15"), r.Node, id)
		if files[name] == nil {
			files[name] = new(bytes.Buffer)
		}
		r.Version = Version
		if err := json.NewEncoder(files[name]).Encode(r); err != nil {
			return err
		}
	}
	for name, lines := range files {
		if err := a.Store.PutFile(ctx, name, lines); err != nil {
			return err
		}
	}
	return nil
}

func folderOf(tenant string) string { return topFolder + "/" + url.PathEscape(tenant) }

// folders returns the folder of a tenant, or all that there are for api.AllTenants.
func (a Archive) folders(ctx context.Context, tenant string) (folders []string, _ error) {
	if tenant != api.AllTenants {
		return []string{folderOf(tenant)}, nil
	}
	names, err := a.Store.Files(ctx, topFolder, "")
	for _, name := range names {
		if name, isFolder := strings.CutSuffix(name, "/"); isFolder {
			folders = append(folders, topFolder+"/"+name)
		}
	}
	return folders, err
}

// batches returns the paths of a tenant's batches for the hours from since and before until.
func (a Archive) batches(ctx context.Context, tenant string, since, until time.Time) (paths []string, _ error) {
	folders, err := a.folders(ctx, tenant)
	if err != nil {
		return nil, err
	}
	for _, folder := range folders {
		days, err := a.Store.Files(ctx, folder, "")
		if err != nil {
			return nil, err
		}
		for _, day := range days {
			if began, notADay := time.Parse(time.DateOnly+"/", day); notADay != nil || !began.Before(until) || !began.AddDate(0, 0, 1).After(since) {
				continue
			}
			names, err := a.Store.Files(ctx, folder+"/"+strings.TrimSuffix(day, "/"), "")
			if err != nil {
				return nil, err
			}
			for _, name := range names {
				prefix, _, _ := strings.Cut(name, "-")
				if hour, notABatch := time.Parse(time.DateOnly+"/15", day+prefix); notABatch == nil && !hour.Before(since) && hour.Before(until) {
					paths = append(paths, folder+"/"+day+name)
				}
			}
		}
	}
	return paths, nil
}

// read refuses a batch that it cannot read in full, since a sum without it would look right.
func (a Archive) read(ctx context.Context, path string, each func(Record) error) error {
	file, err := a.Store.OpenFile(ctx, path)
	if err != nil {
		return err
	}
	defer file.Close()
	for decoder, line := json.NewDecoder(file), 1; ; line++ {
		var r Record
		err := decoder.Decode(&r)
		_, malformed := errors.AsType[*json.SyntaxError](err)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case r.Version > Version:
			return api.Errorf(api.CodeUnsatisfiable, "%s has format %d, and this allocator reads only %d; upgrade it", path, r.Version, Version)
		case malformed, err == nil && r.Version < 1:
			return api.Errorf(api.CodeUnsatisfiable, "line %d of %s in the store is no record of usage; mend or remove the file", line, path)
		case err != nil:
			return fmt.Errorf("line %d of %s in the store: %w", line, path, err)
		}
		if err := each(r); err != nil {
			return err
		}
	}
}

// Expire removes the usage of each day that ended before cutoff.
func (a Archive) Expire(ctx context.Context, cutoff time.Time) error {
	return trajectory.ExpireDays(ctx, a.Store, topFolder, cutoff)
}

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
