package sentry

import (
	"fmt"
	"os"
	"sync"
	_ "unsafe" // for go:linkname

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/sentry/arch"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
)

// spinning decides whether the sentry and a stub spin while they wait for each other.
//
// That makes a system call much quicker on a node with a core to spare, and wastes the CPU on one without.
// gVisor's own monitor judges by latency, takes milliseconds of each command to decide, and cannot see the
// node. So it is off, and this follows the driver's word instead.
type spinning struct {
	// busy is a mapping of protocol.Config.LoadFile.
	busy []byte

	mu sync.Mutex
	on bool
}

func openSpinning(loadFile string, cpus int) (*spinning, error) {
	file, err := os.Open(loadFile)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	busy, err := unix.Mmap(int(file.Fd()), 0, 1, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %s: %w", loadFile, err)
	}
	mostSpinningStubs = uint32(2 * cpus) // as gVisor's monitor would set it
	return &spinning{busy: busy}, nil
}

// follow wraps a system call with a look at the node. Looking from a timer would keep an idle sentry awake.
func (s *spinning) follow(call kernel.SyscallFn) kernel.SyscallFn {
	return func(t *kernel.Task, number uintptr, args arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
		s.update()
		return call(t, number, args)
	}
}

func (s *spinning) update() {
	s.mu.Lock()
	defer s.mu.Unlock()
	want := s.busy[0] == 0
	switch {
	case want && !s.on:
		enableSentrySpin(&systrapState)
		enableStubSpin(&systrapState)
	case !want && s.on:
		// Each of these acts only when it is told twice.
		for range 2 {
			disableSentrySpin(&systrapState)
			disableStubSpin(&systrapState)
		}
	}
	s.on = want
}

//go:linkname systrapState gvisor.dev/gvisor/pkg/sentry/platform/systrap.fastpath
var systrapState byte

//go:linkname mostSpinningStubs gvisor.dev/gvisor/pkg/sentry/platform/systrap.fastPathContextLimit
var mostSpinningStubs uint32

//go:linkname enableSentrySpin gvisor.dev/gvisor/pkg/sentry/platform/systrap.(*fastPathState).enableSentryFP
func enableSentrySpin(state *byte)

//go:linkname enableStubSpin gvisor.dev/gvisor/pkg/sentry/platform/systrap.(*fastPathState).enableStubFP
func enableStubSpin(state *byte)

//go:linkname disableSentrySpin gvisor.dev/gvisor/pkg/sentry/platform/systrap.(*fastPathState).disableSentryFP
func disableSentrySpin(state *byte) bool

//go:linkname disableStubSpin gvisor.dev/gvisor/pkg/sentry/platform/systrap.(*fastPathState).disableStubFP
func disableStubSpin(state *byte) bool
