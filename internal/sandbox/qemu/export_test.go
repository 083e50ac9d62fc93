package qemu

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

var TSCKHz = tscKHz

// PretendHost changes what the probe sees, for a test that is not parallel.
func PretendHost(t *testing.T, cpuInfoFile, device string, limit time.Duration) {
	oldInfo, oldDevice, oldLimit := cpuInfo, kvmDevice, probeLimit
	t.Cleanup(func() { cpuInfo, kvmDevice, probeLimit = oldInfo, oldDevice, oldLimit })
	cpuInfo, kvmDevice, probeLimit = cpuInfoFile, device, limit
}

// AbandonMidSnapshot leaves a sandbox as a process does that dies while it takes a snapshot.
func AbandonMidSnapshot(ctx context.Context, s sandbox.Sandbox) error {
	b := s.(*qemuSandbox)
	err := b.whileStopped(ctx, func(context.Context) error {
		b.Detach()
		return nil
	})
	if err == nil {
		return errors.New("the guest was resumed")
	}
	_, err = os.Stat(b.Path(frozenMark))
	return err
}
