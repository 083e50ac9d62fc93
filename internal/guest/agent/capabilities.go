package agent

import (
	"fmt"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// marker is the capability that the commands of the private view have, and no others. It allows nothing that matters
// in a sandbox. But the kernel lets no process look into one that has a capability which it lacks, root or not.
const marker = unix.CAP_WAKE_ALARM

// withheld are the capabilities that the agent keeps, and that its commands do not get from the bounding set.
var withheld = []uintptr{unix.CAP_SYS_RESOURCE, unix.CAP_NET_ADMIN, unix.CAP_SYS_ADMIN, marker}

// withholdCapabilities makes sure that no program that the agent starts gets the withheld ones, but for the marker
// from the thread that it returns. Capabilities belong to threads, and any thread may fork.
func withholdCapabilities() (*markedThread, error) {
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	sets := new([2]unix.CapUserData)
	if err := unix.Capget(header, &sets[0]); err != nil {
		return nil, err
	}
	if sets[0].Inheritable|sets[1].Inheritable != 0 {
		sets[0].Inheritable, sets[1].Inheritable = 0, 0
		_, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(sets)), 0)
		if errno != 0 {
			return nil, errno
		}
	}
	marked := startMarkedThread(header, *sets)
	for _, capability := range withheld {
		if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability, 0); errno != 0 {
			return nil, errno
		}
	}
	return marked, nil
}

// markedThread is the one thread that can pass the marker on. It has the marker in its inheritable set, to which
// nothing can be added that has left the bounding set. Go starts no other thread from one that is locked.
type markedThread struct {
	calls chan func()
	// err says why it lacks the marker.
	err error
}

func startMarkedThread(header *unix.CapUserHeader, sets [2]unix.CapUserData) *markedThread {
	m := &markedThread{calls: make(chan func())}
	go func() {
		runtime.LockOSThread()
		for call := range m.calls {
			call()
		}
	}()
	sets[marker/32].Inheritable = 1 << (marker % 32)
	m.err = m.do(func() error { return unix.Capset(header, &sets[0]) })
	return m
}

func (m *markedThread) do(f func() error) error {
	done := make(chan error, 1)
	m.calls <- func() { done <- f() }
	return <-done
}

// check refuses under a kernel in which a command could not keep the marker.
func (m *markedThread) check() error {
	if m.err != nil {
		return unsupported(fmt.Errorf("inheriting a capability: %w", m.err))
	}
	if err := unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_IS_SET, marker, 0, 0); err != nil {
		return unsupported(fmt.Errorf("ambient capabilities: %w", err))
	}
	return nil
}
