package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
)

const transferFile = workDir + "/data"

// transfer moves a large file through the API, beside the same calls on a sandbox's channel alone.
func transfer(ctx context.Context, r *rig) (rows []report.Row, err error) {
	_, agent := r.cluster.QEMU()
	config := gvisor.Config{Sentry: filepath.Join(filepath.Dir(agent), "paddock-sentry"), Agent: agent, Dir: filepath.Join(r.dir, "gvisor")}
	runtime, err := gvisor.New(config)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, runtime.Close(), gvisor.Purge(context.WithoutCancel(ctx), config)) }()
	twin, err := startDirect(ctx, runtime, sandbox.Shape{VCPUs: 2, MemoryMB: 1024, DiskMB: 4096, Processes: 256}, "")
	if err != nil {
		return nil, err
	}
	defer twin.agent.Close()
	err = r.withLease(ctx, api.LeaseRequest{}, func(lease string) error {
		rows, err = r.transferBoth(ctx, lease, twin.agent)
		return err
	})
	return rows, err
}

func (r *rig) transferBoth(ctx context.Context, lease string, twin *guest.Client) ([]report.Row, error) {
	size, file := int64(r.size(1<<30, 8<<20)), guest.File{Path: transferFile}
	upload := func(ctx context.Context, content io.Reader) error {
		return r.api.WriteFile(ctx, lease, transferFile, content, api.WriteOptions{})
	}
	download := func(ctx context.Context) (io.ReadCloser, error) { return r.api.ReadFile(ctx, lease, transferFile) }

	// The peaks after an eighth of the size are the baseline of those after all of it.
	_, err := sending(size/8, upload)(ctx)
	_, readErr := receiving(size/8, download)(ctx)
	small, peakErr := r.peaks()
	if err := errors.Join(err, readErr, peakErr); err != nil {
		return nil, err
	}
	samples, err := inTurn(ctx, r.size(3, 1), r.settle,
		sending(size, upload),
		receiving(size, download),
		sending(size, func(ctx context.Context, content io.Reader) error { return twin.WriteFile(ctx, file, content) }),
		receiving(size, func(ctx context.Context) (io.ReadCloser, error) {
			body, _, err := twin.ReadFile(ctx, file, size)
			return body, err
		}),
	)
	large, peakErr := r.peaks()
	if err := errors.Join(err, peakErr); err != nil {
		return nil, err
	}
	rate := func(name string, ours, baseline []float64) report.Row {
		return report.Row{
			Name: fmt.Sprintf("%s of %d MiB", name, size>>20), Unit: report.MegabytesPerSecond, Ours: ours,
			Against: "the channel alone", Baseline: baseline, Target: report.Target{Kind: report.RatioAtLeast, Limit: 0.8},
		}
	}
	return []report.Row{rate("Upload", samples[0], samples[2]), rate("Download", samples[1], samples[3]), {
		Name: "Both: peak memory of allocator and driver", Unit: report.Megabytes, Ours: megabytes(large),
		Against: fmt.Sprintf("%d MiB", size>>23), Baseline: megabytes(small), Target: report.Target{Kind: report.RatioAtMost, Limit: 1.5},
	}}, nil
}

func (r *rig) peaks() (int64, error) {
	allocator, allocatorErr := peakMemory(r.cluster.Allocator.PID())
	driver, driverErr := peakMemory(r.driver)
	return allocator + driver, errors.Join(allocatorErr, driverErr)
}

// filler is an endless file that costs nothing to read. Nothing on its way compresses.
type filler struct{}

func (filler) Read(p []byte) (int, error) { return len(p), nil }

func sending(size int64, write func(context.Context, io.Reader) error) sampler {
	return func(ctx context.Context) (float64, error) {
		began := time.Now()
		err := write(ctx, io.LimitReader(filler{}, size))
		return float64(size) / 1e6 / time.Since(began).Seconds(), err
	}
}

func receiving(size int64, open func(context.Context) (io.ReadCloser, error)) sampler {
	return func(ctx context.Context) (float64, error) {
		began := time.Now()
		body, err := open(ctx)
		if err != nil {
			return 0, err
		}
		defer body.Close()
		// io.Discard by itself would read 8 KiB at a time.
		n, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, body, make([]byte, 256<<10))
		if err == nil && n != size {
			err = fmt.Errorf("read %d bytes of %d", n, size)
		}
		return float64(size) / 1e6 / time.Since(began).Seconds(), err
	}
}
