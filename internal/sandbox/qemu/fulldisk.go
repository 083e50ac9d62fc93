package qemu

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
)

// statusDiskFull is that of a machine that QEMU has stopped at a write for which the node has no room.
const statusDiskFull = "io-error"

const (
	retryEvery = 100 * time.Millisecond
	// retriesPerError is how many retries count as one of Usage.NodeDiskErrors. The guest is given no error, but
	// its clock stands still while the platform's timeouts run.
	retriesPerError = 5
)

// retryWrites has QEMU repeat the writes that it has stopped at, until the node has room for them.
func (b *qemuSandbox) retryWrites() {
	for retries := 1; ; retries++ {
		select {
		case <-b.Attached.Done():
			return
		case <-b.Done():
			return
		case <-b.stalled:
		}
		select {
		case <-b.Attached.Done():
			return
		case <-time.After(retryEvery):
		}
		if retries%retriesPerError == 0 {
			b.diskErrors.add()
		}
		b.retryWrite()
	}
}

// retryWrite passes the gate, since a snapshot needs the machine to stay stopped. If the write fails again,
// QEMU reports another stop.
func (b *qemuSandbox) retryWrite() {
	b.links.gate.RLock()
	defer b.links.gate.RUnlock()
	// These have no time limit, since a QEMU that sleeps answers once it is woken. They fail only if it has died.
	var machine struct{ Status string }
	if err := b.monitor.Call(b.Attached, "query-status", nil, &machine); err == nil && machine.Status == statusDiskFull {
		_ = b.monitor.Call(b.Attached, "cont", nil, nil)
	}
}

// volumeIsFull is told of a request that a volume had no room for, and how large it would have made a file.
// A volume has no limit of its own, so a guest could ask it for more than any node has.
func (b *qemuSandbox) volumeIsFull(size int64) {
	if size <= b.record.Machine.diskBytes() {
		b.diskErrors.add()
	}
}

// diskErrors counts the times that the node's disk was full. It keeps the count as the size of a sparse file,
// which a full disk can still change. It is safe for concurrent use.
type diskErrors struct {
	path string
	log  hclog.Logger
	// mu is held while count is raised and stored.
	mu    sync.Mutex
	count atomic.Int64
}

func (d *diskErrors) add() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := os.Truncate(d.path, d.count.Add(1)); err != nil {
		d.log.Warn("cannot record that the node's disk is full", "error", err)
	}
}

// load makes the file, or reads that of an earlier process. A failure only keeps the count from the next process.
func (d *diskErrors) load() {
	file, err := os.OpenFile(d.path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err == nil {
		d.count.Store(info.Size())
	}
}
