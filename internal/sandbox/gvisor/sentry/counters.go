package sentry

import (
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// counters is a mapping of protocol.CountersFile, with the layout of protocol.Counters.
type counters struct{ diskErrors, killedStubs atomic.Uint32 }

// openCounters writes the file in full, so that counting needs no more of a disk that may be full by then.
func openCounters() (*counters, error) {
	const size = unsafe.Sizeof(counters{})
	file, err := os.Create(protocol.CountersFile)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if _, err := file.Write(make([]byte, size)); err != nil {
		return nil, err
	}
	mapped, err := unix.Mmap(int(file.Fd()), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %s: %w", protocol.CountersFile, err)
	}
	return (*counters)(unsafe.Pointer(&mapped[0])), nil
}
