package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

// manyTemplates weighs a data set of templates on one base, and then leases one after another.
func manyTemplates(ctx context.Context, r *rig) ([]report.Row, error) {
	const baseBytes, addedBytes = 300e6, 1e6
	base, err := r.api.Template(ctx, "base")
	if err != nil {
		return nil, err
	}
	if base.Size < baseBytes {
		padded, err := r.addLayer(ctx, base, "padded", int(baseBytes-base.Size))
		if err != nil {
			return nil, err
		}
		base = padded.Template
	}
	templates, err := r.addTemplates(ctx, base, r.size(200, 3), addedBytes)
	if err != nil {
		return nil, err
	}
	if err := r.fetchAll(ctx, templates); err != nil {
		return nil, err
	}

	var apart int64
	for _, t := range templates {
		apart += t.Size
	}
	var rows []report.Row
	for _, place := range []struct{ name, dir string }{
		{"in the store", r.storeDir()},
		{"on the node", r.cacheDir()},
	} {
		used, err := diskUsage(place.dir)
		if err != nil {
			return nil, err
		}
		rows = append(rows, report.Row{
			Name: fmt.Sprintf("%d templates on a %.0f MB base, %s", len(templates), float64(base.Size)/1e6, place.name),
			Unit: report.Megabytes, Ours: megabytes(used), Against: "a copy each", Baseline: megabytes(apart),
			Target: report.Target{Kind: report.AtMost, Limit: 1000},
		})
	}

	syscall.Sync() // or the writing back of all that would run beside the samples
	leases, err := comparison{
		samples: r.size(30, 2),
		before:  r.settle,
		ours: func(ctx context.Context) (float64, error) {
			next := templates[0]
			templates = templates[1:] // a second lease would find the spare that the first one left
			return r.leaseToOutput(ctx, api.LeaseRequest{Template: next.Name})
		},
		baseline: r.bare.runToOutput,
	}.fill(ctx, report.Row{
		Name: "Lease of a cached template, not warm, to first output", Unit: report.Milliseconds, Against: "runsc run",
		Target: report.Target{Kind: report.RatioAtMost, Limit: 1.3},
	})
	return append(rows, leases...), err
}

// fetchAll gets templates into the node's cache, with no sandbox made of them.
func (r *rig) fetchAll(ctx context.Context, templates []layered) error {
	var names []string
	for _, t := range templates {
		names = append(names, t.Name)
	}
	if _, err := r.api.Prefetch(ctx, api.PrefetchRequest{Templates: names}); err != nil {
		return fmt.Errorf("prefetch: %w", err)
	}
	// The API does not list a node's cache. A template's manifest is the last of it to be written.
	missing := func(t layered) bool {
		_, err := os.Stat(filepath.Join(r.cacheDir(), "templates", strings.TrimPrefix(t.Digest, "sha256:")))
		return err != nil
	}
	return await(ctx, "the node to fetch the templates", func() (bool, error) {
		return !slices.ContainsFunc(templates, missing), nil
	})
}
