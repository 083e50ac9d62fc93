package sentry

import (
	"strings"

	"gvisor.dev/gvisor/pkg/sentry/kernel"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// idleCalls are those in which the agent's threads wait while it has nothing to do.
var idleCalls = map[string]bool{
	"futex": true, "epoll_wait": true, "epoll_pwait": true, "nanosleep": true, "restart_syscall": true, "wait4": true, "waitid": true,
}

// Examine is protocol.MethodExamine.
func (c *Control) Examine(_ *struct{}, agent *protocol.Agent) error {
	if !c.mu.TryLock() {
		agent.Held = true
		return nil
	}
	defer c.mu.Unlock()
	agent.Held = c.paused
	var threads []*kernel.Task
	c.files.Kernel.GlobalInit().ForEachTask(func(t *kernel.Task) bool {
		threads = append(threads, t)
		return true
	})
	for _, t := range threads {
		examineThread(t, agent)
	}
	return nil
}

func examineThread(t *kernel.Task, agent *protocol.Agent) {
	if t.ExitState() != kernel.TaskExitNone {
		agent.Exiting = true
		return
	}
	if strings.Contains(t.StateStatus(), "stop") {
		agent.Stopped = true
		return
	}
	// gVisor blocks a task in these ways only for the guest's own pipes, locks, children and the like.
	if state := t.TaskGoroutineState(); state != kernel.TaskGoroutineBlockedInterruptible && state != kernel.TaskGoroutineStopped {
		return
	}
	// The thread may wake meanwhile, which at worst gives another call's name.
	if name := t.SyscallTable().LookupName(t.Arch().SyscallNo()); !idleCalls[name] {
		agent.BlockedIn = name
	}
}
