package sentry

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/log"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

const (
	// widestGap bounds a search of the namespace's pids, which are given out in order and seldom, since stubs
	// are pooled. The search must be quick: a guest process that was killed for memory holds that until it ends.
	widestGap = 1024
	// dyingLimit is how long a stub that no longer answers may take to become a zombie.
	dyingLimit = time.Second
)

// stubWatch counts the stubs that were killed from outside the sandbox.
//
// Systrap runs each guest process in a stub, whose workers are the stub's children. If one of them dies, all
// the others get SIGKILL, and gVisor ends the guest's process as if by that signal. It says so only in a warning,
// before the guest can learn of it. So this is the target of gVisor's log. It keeps none of the text: a guest can
// provoke any number of warnings, and stderr is a file on the node's disk.
type stubWatch struct {
	killed *atomic.Uint32

	mu sync.Mutex
	// judged has the pids of the dead that have been accounted for.
	judged map[int]bool
}

// Emit implements log.Emitter.
func (w *stubWatch) Emit(_ int, _ log.Level, _ time.Time, format string, args ...any) {
	var pid, tid int
	switch {
	case strings.HasPrefix(format, "the subprocess %d exited") && len(args) > 0:
		pid, _ = args[0].(int)
	case strings.Contains(format, "handlePtraceSyscallRequest failed: unable to attach"):
		// This names no stub. Only the first, from which all others are forked, is never reported in another way.
		pid = firstChild()
		if !awaitDeath(pid) {
			return
		}
	default:
		if !isOfStub(format, args) {
			return
		}
		if _, err := fmt.Sscanf(format, "[%d:%d] ", &pid, &tid); err != nil || !awaitDeath(pid) {
			return
		}
	}
	if pid > 0 {
		w.judge(pid)
	}
}

// isOfStub tells the warnings in which systrap has failed to reach a stub.
func isOfStub(format string, args []any) bool {
	if strings.Contains(format, "Cannot interrupt stub thread") || strings.Contains(format, "failed waiting for seccomp notify") {
		return true
	}
	return strings.HasSuffix(format, "] %s") && strings.Contains(fmt.Sprint(args...), "syscall thread")
}

// judge counts a dead stub, unless it died of a worker's crash, which a guest can bring about. The workers
// have become our children by now, and gVisor leaves them as zombies.
func (w *stubWatch) judge(stub int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.judged[stub] {
		return
	}
	w.judged[stub] = true
	for pid, last := stub+1, stub; pid <= last+widestGap; pid++ {
		status, dead, child := peek(pid)
		if child {
			last = pid
		}
		if dead && !w.judged[pid] && protocol.Crashed(status) {
			w.judged[pid] = true
			return
		}
	}
	w.killed.Add(1)
}

func firstChild() int {
	for pid := 2; pid <= widestGap; pid++ {
		if _, _, child := peek(pid); child {
			return pid
		}
	}
	return 0
}

// awaitDeath polls, since the filter allows no wait that blocks and leaves the zombie to gVisor.
func awaitDeath(pid int) bool {
	for range dyingLimit / time.Millisecond {
		if _, dead, child := peek(pid); dead || !child {
			return true
		}
		time.Sleep(time.Millisecond)
	}
	return false
}

// peek looks at a child without reaping it.
func peek(pid int) (status unix.WaitStatus, dead, child bool) {
	var info linux.SignalInfo
	_, _, errno := unix.RawSyscall6(unix.SYS_WAITID, unix.P_PID, uintptr(pid), uintptr(unsafe.Pointer(&info)), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, 0, 0)
	switch info.Code {
	case linux.CLD_EXITED:
		return unix.WaitStatus(info.Status() << 8), true, true
	case linux.CLD_KILLED, linux.CLD_DUMPED:
		return unix.WaitStatus(info.Status()), true, true
	default:
		return 0, false, errno == 0
	}
}
