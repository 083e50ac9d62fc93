package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
)

const vmPool = "vm"

// microVM measures the runtime itself, since a pool hides both boots and restores behind its spares. Then it measures a pool.
func microVM(ctx context.Context, r *rig) ([]report.Row, error) {
	h, err := newHypervisor(ctx, r)
	if err != nil {
		return nil, err
	}
	rows, err := h.measure(ctx, r)
	if err := errors.Join(err, h.close()); err != nil {
		return rows, err
	}

	stop, err := r.runPool(ctx, vmPool, map[string]any{"runtime": "qemu", "vcpus": 1})
	if err != nil {
		return rows, err
	}
	lease, err := comparison{
		samples: r.size(20, 2),
		before: func(ctx context.Context) error {
			return await(ctx, "the microVM pool to be warm", func() (bool, error) {
				pool, err := r.pool(ctx, vmPool)
				if err != nil || pool.Warm < pool.Slots {
					return false, err
				}
				return idle(ctx, r.driver)
			})
		},
		ours: func(ctx context.Context) (float64, error) {
			return r.leaseToOutput(ctx, api.LeaseRequest{Pool: vmPool})
		},
		baseline: func(ctx context.Context) (float64, error) { return r.leaseToOutput(ctx, api.LeaseRequest{}) },
	}.fill(ctx, report.Row{Name: h.name("Warm microVM lease to first output"), Unit: report.Milliseconds, Against: "the same in gVisor"})
	return append(rows, lease...), errors.Join(err, stop())
}

// idle says whether none of a process's children used the CPU for a moment.
func idle(ctx context.Context, parent int) (bool, error) {
	pids := childrenOf(parent)
	before, _ := cpuTimes(pids) // one that has gone makes the two differ
	select {
	case <-ctx.Done():
		return false, ctx.Err()
	case <-time.After(300 * time.Millisecond):
		after, err := cpuTimes(childrenOf(parent))
		return err == nil && slices.EqualFunc(before, after, func(a, b time.Duration) bool { return b-a < 10*time.Millisecond }), nil
	}
}

// hypervisor is the QEMU runtime with no driver, on the files of the template "base".
type hypervisor struct {
	*qemu.Runtime
	config qemu.Config
}

func newHypervisor(ctx context.Context, r *rig) (*hypervisor, error) {
	if r.cluster.NoMicroVMs != nil {
		return nil, r.cluster.NoMicroVMs
	}
	block, agent := r.cluster.QEMU()
	h := &hypervisor{config: qemu.Config{
		Root: block.Root, QEMU: block.Binary, Kernel: block.Kernel, Init: block.Init, Agent: agent, Dir: filepath.Join(r.dir, "qemu"),
	}}
	finding, err := qemu.Probe(ctx, h.config, true)
	if err != nil {
		return nil, err
	}
	h.config.Accelerator = finding.Accelerator
	h.Runtime, err = qemu.New(h.config)
	return h, err
}

func (h *hypervisor) close() error {
	return errors.Join(h.Close(), qemu.Purge(context.Background(), h.config))
}

// name marks a row with the accelerator, since figures from one say nothing about the other.
func (h *hypervisor) name(row string) string { return fmt.Sprintf("%s (%s)", row, h.Accelerator()) }

// start boots a guest of 256 MiB, or restores one if snapshot is set.
func (h *hypervisor) start(ctx context.Context, snapshot string) (direct, error) {
	return startDirect(ctx, h, sandbox.Shape{VCPUs: 1, MemoryMB: 256, DiskMB: 4096, Processes: 256}, snapshot)
}

// memory adds up fields of smaps_rollup over the processes in the machine's cgroup, in MiB.
func (m direct) memory(fields ...string) (float64, error) {
	files, _ := filepath.Glob("/proc/[0-9]*/cgroup")
	var total int64
	for _, file := range files {
		if groups, _ := os.ReadFile(file); !strings.Contains(string(groups), "/"+m.id+"\n") {
			continue
		}
		for _, field := range fields {
			kib, err := procField(filepath.Join(filepath.Dir(file), "smaps_rollup"), field)
			if err != nil {
				return 0, err
			}
			total += kib
		}
	}
	if total == 0 {
		return 0, fmt.Errorf("microVM %s has no process", m.id)
	}
	return float64(total) / 1024, nil
}

// measure leaves its machines to close.
func (h *hypervisor) measure(ctx context.Context, r *rig) ([]report.Row, error) {
	// As the driver does: one command, then the snapshot.
	snapshot := filepath.Join(r.dir, "qemu-snapshot")
	first, err := h.start(ctx, "")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(first.runToOutput(ctx), os.Mkdir(snapshot, 0o700)); err != nil {
		return nil, err
	}
	booted, err := first.memory("Rss:")
	if err := errors.Join(err, first.Snapshot(ctx, snapshot), first.end(ctx)); err != nil {
		return nil, err
	}

	toAnswer := func(snapshot string) sampler {
		return func(ctx context.Context) (float64, error) {
			began := time.Now()
			m, err := h.start(ctx, snapshot)
			if err != nil {
				return 0, err
			}
			took := millisecondsSince(began)
			return took, errors.Join(m.runToOutput(ctx), m.end(ctx))
		}
	}
	rows, err := comparison{samples: r.size(10, 1), before: r.settle, ours: toAnswer(snapshot), baseline: toAnswer("")}.fill(ctx, report.Row{
		Name: h.name("MicroVM restore to the agent's answer"), Unit: report.Milliseconds, Against: "a boot",
		Target: report.Target{Kind: report.RatioAtMost, Limit: 0.125},
	})
	if err != nil {
		return nil, err
	}

	clones := make([]direct, r.size(10, 2))
	for i := range clones {
		if clones[i], err = h.start(ctx, snapshot); err != nil {
			return rows, err
		}
		defer clones[i].agent.Close()
		if err := errors.Join(clones[i].runToOutput(ctx), clones[i].Sleep(false)); err != nil {
			return rows, err
		}
	}
	row := report.Row{
		Name: h.name("Private memory of an idle clone of 256 MiB"), Unit: report.Mebibytes, Against: "resident in a booted one",
		Baseline: []float64{booted}, Target: report.Target{Kind: report.AtMost, Limit: 40},
	}
	for _, clone := range clones {
		private, err := clone.memory("Private_Clean:", "Private_Dirty:")
		if err != nil {
			return rows, err
		}
		row.Ours = append(row.Ours, private)
	}
	return append(rows, row), nil
}
