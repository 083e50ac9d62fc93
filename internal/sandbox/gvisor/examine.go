package gvisor

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

// examineLimit is how long a sentry gets to say what it sees.
const examineLimit = 5 * time.Second

// Examine goes from the surest evidence to the weakest.
func (b *gvisorSandbox) Examine(ctx context.Context) sandbox.Death {
	b.Still.Lock()
	defer b.Still.Unlock()
	if b.alive() != nil || b.Asleep.Load() {
		return sandbox.Death{}
	}
	threads := state.Observe(ctx, b.record.Cgroup)
	if slices.Contains(threads.Stopped, b.record.Sentry.PID) {
		return state.PlatformFault("the host has stopped gVisor's sentry")
	}
	agent, err := b.askSentry(ctx)
	_, refused := errors.AsType[refusal](err)
	answers := err == nil || refused
	usage, _ := b.Usage()
	switch {
	case usage.HostKills > 0:
		return state.PlatformFault("the host killed one of gVisor's stubs")
	case agent.Held:
		return state.PlatformFault("gVisor was left paused")
	case agent.Stopped:
		return state.GuestFault("the guest stopped its agent")
	case agent.Exiting:
		return state.GuestFault("the guest's PID 1 exited or was killed")
	// The sentry stops a stub for a moment to give it a worker, and one that is starved may be slow to go on.
	case len(threads.Stopped) > 0 && answers:
		return state.PlatformFault("the host has stopped one of gVisor's stubs")
	// Threads that wait for a lock look stuck while its holder waits for the CPU.
	case threads.Running > b.record.Shape.VCPUs:
		return state.GuestFault(starved)
	case threads.Stuck:
		return state.PlatformFault("gVisor is frozen, or stuck on the node's disk")
	case agent.BlockedIn != "":
		return state.GuestFault("the guest keeps its agent waiting in " + state.OneLine(agent.BlockedIn))
	case threads.Running > 0:
		return state.GuestFault(starved)
	case !answers:
		return state.PlatformFault("gVisor's sentry does not answer")
	case refused:
		// If this were the platform's fault, `kill -STOP 1` would spare a guest its score.
		return state.GuestFault("gVisor answers and nothing on the host holds it up, so the guest has stopped or blocked its agent")
	default:
		return state.PlatformFault("nothing shows that the guest stopped or starved it")
	}
}

const starved = "the guest starved its agent with its own use of CPU or memory"

// askSentry returns a refusal if the sentry is well but cannot tell, as runsc's and those of earlier releases cannot.
func (b *gvisorSandbox) askSentry(ctx context.Context) (agent protocol.Agent, err error) {
	ctx, cancel := context.WithTimeout(ctx, examineLimit)
	defer cancel()
	socket := b.Path(protocol.ControlSocket)
	if b.record.Gofer.PID != 0 {
		socket = runscSocket(b)
		_, err := os.Stat(b.Path(pausedMark))
		agent.Held = err == nil
	}
	err = exchange(ctx, socket, protocol.MethodExamine, "{}", nil, &agent)
	return agent, err
}
