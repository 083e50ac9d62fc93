// Bench measures Paddock beside bare runsc, on clusters that it starts and removes.
// docs/reference/performance.md explains each row.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/e2e/internal/program"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

// scenario is one experiment. Each has a file of its own, and a line in scenarios.
type scenario struct {
	name string
	// cluster describes a new cluster for this scenario alone. Without it the scenario runs on the
	// shared one, and must leave no lease or job behind.
	cluster func(scale) devcluster.Config
	run     func(context.Context, *rig) ([]report.Row, error)
}

// scenarios run in this order. Those on the shared cluster stand together, so that it starts once.
var scenarios = []scenario{
	{name: "lease", run: warmLease},
	{name: "reset", run: reset},
	{name: "exec", run: execCommand},
	{name: "clients", run: clients},
	{name: "download", run: download},
	{name: "standby", run: standby},
	{name: "snapshot", run: snapshotHoldUp},
	{name: "grade", run: grade},
	{name: "load", cluster: loadCluster, run: underLoad},
	{name: "episodes", cluster: episodeCluster, run: episodes},
	{name: "startup", cluster: sparelessCluster, run: slowStart},
	{name: "suites", cluster: suiteCluster, run: suites},
	{name: "density", cluster: densityCluster, run: density},
	{name: "transfer", cluster: sparelessCluster, run: transfer},
	{name: "observed", cluster: unobservedCluster, run: observed},
	{name: "microvm", cluster: newCluster, run: microVM},
	{name: "fork", cluster: forkCluster, run: fork},
	{name: "dedup", cluster: newCluster, run: snapshotSpace},
	{name: "templates", cluster: newCluster, run: manyTemplates},
	{name: "cold", cluster: coldCluster, run: coldImage},
	{name: "cache", cluster: smallCacheCluster, run: workingSet},
	{name: "scale", cluster: poollessCluster, run: manySlots},
}

// newCluster is a default one whose store and cache hold nothing of another scenario's.
func newCluster(scale) devcluster.Config { return devcluster.Config{} }

// scale chooses between the sizes of a full run and of a quick one.
type scale struct{ quick bool }

func (s scale) size(full, quick int) int {
	if s.quick {
		return quick
	}
	return full
}

type options struct {
	scale
	only, bin, json string
	markdown        bool
}

func main() {
	log.SetFlags(0)
	var o options
	flag.StringVar(&o.only, "only", "", "run only these `scenarios`, separated by commas: "+strings.Join(scenarioNames(), ", "))
	flag.BoolVar(&o.quick, "quick", false, "run at a tiny size, to see that the scenarios work")
	flag.StringVar(&o.json, "json", "", "also write every sample to this `file`")
	flag.BoolVar(&o.markdown, "markdown", false, "print the table as Markdown")
	flag.StringVar(&o.bin, "bin", "bin", "the `directory` of Paddock's programs")
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatalf("bench: unexpected argument %q: name scenarios with -only", flag.Arg(0))
	}
	program.Main("bench", func(ctx context.Context) error { return run(ctx, o) })
}

// run prints the rows that it has, also after a failure or an interrupt. A missed target is no error.
func run(ctx context.Context, o options) error {
	chosen, err := choose(o.only)
	if err != nil {
		return err
	}
	result := report.Report{Quick: o.quick}
	if result.Machine, err = report.ThisMachine(); err != nil {
		return err
	}
	if o.json != "" {
		// A bad path should not cost a whole run.
		if err := os.WriteFile(o.json, nil, 0o644); err != nil {
			return fmt.Errorf("-json: %w", err)
		}
	}
	result.Rows, err = runScenarios(ctx, o, chosen)

	switch {
	case len(result.Rows) == 0:
	case o.markdown:
		fmt.Print(result.Markdown())
	default:
		fmt.Print(result.Text())
	}
	if o.json == "" {
		return err
	}
	data, encodeErr := result.JSON()
	return errors.Join(err, encodeErr, os.WriteFile(o.json, data, 0o644))
}

// runScenarios has one cluster up at a time, since even an idle one takes some of the CPU.
func runScenarios(ctx context.Context, o options, chosen []scenario) (rows []report.Row, err error) {
	var r *rig
	for i, s := range chosen {
		if r == nil {
			var config devcluster.Config
			if s.cluster != nil {
				config = s.cluster(o.scale)
			}
			config.BinDir = o.bin
			log.Print("Starting a cluster")
			var startErr error
			r, startErr = startRig(ctx, config, o.scale)
			if startErr != nil {
				return rows, errors.Join(err, startErr)
			}
		}
		log.Printf("Running %s", s.name)
		found, runErr := s.run(ctx, r)
		rows = append(rows, found...)
		if ctx.Err() != nil {
			log.Print("Cleaning up")
			return rows, errors.Join(err, context.Cause(ctx), r.close())
		}
		if runErr != nil {
			log.Printf("%s failed\n%s\n%s", s.name, r.cluster.Allocator.Tail(), r.node.Tail())
			err = errors.Join(err, fmt.Errorf("%s: %w", s.name, runErr))
		}
		if keep := runErr == nil && s.cluster == nil && i+1 < len(chosen) && chosen[i+1].cluster == nil; !keep {
			err = errors.Join(err, r.close())
			r = nil
		}
	}
	return rows, err
}

func choose(only string) ([]scenario, error) {
	if only == "" {
		return scenarios, nil
	}
	wanted := strings.Split(only, ",")
	for _, name := range wanted {
		if !slices.Contains(scenarioNames(), name) {
			return nil, fmt.Errorf("-only: there is no scenario %q: choose from %s", name, strings.Join(scenarioNames(), ", "))
		}
	}
	return slices.DeleteFunc(slices.Clone(scenarios), func(s scenario) bool { return !slices.Contains(wanted, s.name) }), nil
}

func scenarioNames() (names []string) {
	for _, s := range scenarios {
		names = append(names, s.name)
	}
	return names
}
