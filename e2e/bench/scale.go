package main

import (
	"context"
	"fmt"
	"log"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/e2e/bench/internal/simulation"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// poollessCluster leaves every slot to the simulation.
func poollessCluster(scale) devcluster.Config { return devcluster.Config{Slots: -1} }

// atSize is the samples of one size of the simulated cluster.
type atSize struct {
	latency, renewals, grants, churn []float64
	allocatorCPU, consulCPU          []float64
	allocatorPeak, consulPeak        []float64
}

// manySlots measures the real allocator and Consul with simulated nodes, and again with ten times as many.
func manySlots(ctx context.Context, r *rig) ([]report.Row, error) {
	// This process stands in for many machines, and should leave the cores to what it measures.
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	nodeCerts, _, err := nodeapi.WriteCerts(filepath.Join(r.cluster.Dir, "certs"))
	if err != nil {
		return nil, err
	}
	sim, err := simulation.New(ctx, simulation.Config{
		API: r.api, ConsulAddr: r.cluster.ConsulAddr, NodeCerts: nodeCerts,
		SlotsPerNode: r.size(400, 100), RenewEvery: api.DefaultTTL / time.Duration(r.size(3, 60)),
	})
	if err != nil {
		return nil, err
	}
	defer sim.Close()
	slots := r.size(10_000, 200)
	small, err := r.measureAt(sim, slots)
	if err != nil {
		return nil, err
	}
	large, err := r.measureAt(sim, 10*slots)
	if err != nil {
		return nil, err
	}
	if missed := sim.MissedHeartbeats(); missed > 0 {
		log.Printf("%d heartbeats timed out, so the machine is too busy for these figures to count", missed)
	}
	row := func(name string, unit report.Unit, ours, baseline []float64, target report.Target) report.Row {
		return report.Row{
			Name: fmt.Sprintf("%d simulated slots: %s", 10*slots, name), Unit: unit, Ours: ours,
			Against: fmt.Sprintf("%d slots", slots), Baseline: baseline, Target: target,
		}
	}
	var none report.Target
	return []report.Row{
		row("lease", report.Milliseconds, large.latency, small.latency, report.Target{Kind: report.RatioAtMost, Limit: 2}),
		row("renewals meanwhile", report.PerSecond, large.renewals, small.renewals, none),
		row("grants", report.PerSecond, large.grants, small.grants, report.Target{Kind: report.AtLeast, Limit: 1000}),
		row("grants, with as many releases", report.PerSecond, large.churn, small.churn, none),
		row("allocator's CPU for a grant and a release", report.Microseconds, large.allocatorCPU, small.allocatorCPU, none),
		row("Consul's CPU for a grant and a release", report.Microseconds, large.consulCPU, small.consulCPU, none),
		row("allocator's peak memory", report.Mebibytes, large.allocatorPeak, small.allocatorPeak, report.Target{Kind: report.AtMost, Limit: 1024}),
		row("Consul's peak memory", report.Mebibytes, large.consulPeak, small.consulPeak, none),
	}, nil
}

func (r *rig) measureAt(sim *simulation.Cluster, slots int) (m atSize, err error) {
	began := time.Now()
	if err := sim.Grow(slots); err != nil {
		return m, fmt.Errorf("grow to %d slots: %w", slots, err)
	}
	log.Printf("%d of %d slots are leased after %.0f s", sim.Standing(), slots, time.Since(began).Seconds())

	// A full run's samples take just over a minute, so that a sweep falls among them.
	began, renewed := time.Now(), sim.Renewals()
	if m.latency, err = sim.Latencies(r.size(3100, 10), 20*time.Millisecond); err != nil {
		return m, err
	}
	m.renewals = []float64{float64(sim.Renewals()-renewed) / time.Since(began).Seconds()}

	count := slots / 25
	for range r.size(3, 1) {
		began = time.Now()
		ids, err := sim.Take(count)
		if err != nil {
			return m, err
		}
		m.grants = append(m.grants, float64(count)/time.Since(began).Seconds())
		if err := sim.Release(ids); err != nil {
			return m, err
		}
		if err := r.churn(sim, count, &m); err != nil {
			return m, err
		}
	}
	for pid, into := range map[int]*[]float64{r.cluster.Allocator.PID(): &m.allocatorPeak, r.cluster.Consul.PID(): &m.consulPeak} {
		peak, err := peakMemory(pid)
		if err != nil {
			return m, err
		}
		*into = []float64{float64(peak) / (1 << 20)}
	}
	return m, nil
}

func (r *rig) churn(sim *simulation.Cluster, count int, m *atSize) error {
	pids := []int{r.cluster.Allocator.PID(), r.cluster.Consul.PID()}
	before, err := cpuTimes(pids)
	if err != nil {
		return err
	}
	began := time.Now()
	if err := sim.Churn(count); err != nil {
		return err
	}
	m.churn = append(m.churn, float64(count)/time.Since(began).Seconds())
	after, err := cpuTimes(pids)
	if err != nil {
		return err
	}
	each := func(i int) float64 { return float64((after[i] - before[i]).Microseconds()) / float64(count) }
	m.allocatorCPU, m.consulCPU = append(m.allocatorCPU, each(0)), append(m.consulCPU, each(1))
	return nil
}
