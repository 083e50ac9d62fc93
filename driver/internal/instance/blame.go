package instance

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// deathLag is how long after its first symptom the runtime may take to report a death.
const deathLag = 2 * time.Second

// Failure is why a sandbox stopped working, in the words that its lease will use.
type Failure struct {
	Reason api.Reason
	Detail string
	// Disturbed is a code for the lease's disturbed list, if one applies.
	Disturbed string
}

func (f *Failure) Error() string { return fmt.Sprintf("%s: %s", f.Reason, f.Detail) }

func crashed(format string, args ...any) *Failure {
	return &Failure{Reason: api.ReasonRuntimeCrashed, Detail: fmt.Sprintf(format, args...)}
}

func failureOf(death sandbox.Death) *Failure {
	f := &Failure{Reason: api.ReasonRuntimeCrashed, Detail: death.Detail}
	switch death.Cause {
	case sandbox.CauseOOM:
		f.Reason = api.ReasonOOM
	case sandbox.CauseGuest:
		f.Reason = api.ReasonGuestDied
	case sandbox.CauseNodeOOM:
		f.Disturbed = api.DisturbedNodeOutOfMemory
	case sandbox.CauseCrash, sandbox.CauseKilled:
	}
	return f
}

// Shortages returns the codes for a node that is short of disk, and for the faults that a sandbox's counters have
// recorded between two readings.
func Shortages(before, after sandbox.Usage, diskLow bool) (codes []string) {
	if after.NodeOOMKills > before.NodeOOMKills {
		codes = append(codes, api.DisturbedNodeOutOfMemory)
	}
	if after.HostKills > before.HostKills {
		codes = append(codes, api.DisturbedProcessKilled)
	}
	if diskLow || after.NodeDiskErrors > before.NodeDiskErrors {
		codes = append(codes, api.DisturbedNodeOutOfDisk)
	}
	return codes
}

// watchChannel ends the instance when its channel breaks, and closes the channel when the instance ends.
func (inst *Instance) watchChannel() {
	select {
	case <-inst.agent.Done():
		inst.blameChannel(inst.agent.Err())
	case <-inst.life.Done():
	}
	_ = inst.agent.Close() // nothing more will be said on it
}

// blameChannel ends the instance over a broken channel. Only the sandbox writes to the channel, so a breach of the
// protocol is the guest's doing. A channel that merely fails is no evidence.
func (inst *Instance) blameChannel(err error) {
	if errors.Is(err, guest.ErrProtocol) {
		inst.endUnlessDead(&Failure{Reason: api.ReasonGuestDied, Detail: err.Error()})
		return
	}
	// A sandbox that is dying closes its channel first, and a large one can take long over the rest.
	inst.watchdog.run(inst.life, "the channel to the agent was broken ("+err.Error()+")")
}

// endUnlessDead ends the instance over a symptom. A dying sandbox shows it too, and then the runtime has
// the last word on the cause.
func (inst *Instance) endUnlessDead(symptom *Failure) {
	if clock.Sleep(inst.life, deathLag) == nil {
		inst.end(symptom)
	}
}

// AwaitDeath gives the runtime its time to report a death that a failed call may have been the symptom of.
// It returns Err, which is nil if the sandbox lives on.
func (inst *Instance) AwaitDeath() error {
	_ = clock.Sleep(inst.life, deathLag) // Err has the cause
	return inst.Err()
}

// WithWatchdog runs a call that a sound agent answers at once. If it does not, the instance fails. Without this a policy
// could escape its reward by hanging.
func (inst *Instance) WithWatchdog(call func(context.Context) error) error {
	waiting, answered := context.WithCancel(inst.life)
	var watching sync.WaitGroup
	watching.Go(func() { inst.watchdog.run(waiting, "the agent did not answer") })
	err := call(inst.life)
	answered()
	watching.Wait()
	if cause := inst.Err(); err != nil && cause != nil {
		return cause
	}
	return err
}

// watchdog fails an instance whose agent is silent for too long. The runtime says who is to blame.
type watchdog struct {
	timeout  time.Duration
	withheld func() time.Duration
	stopped  func() bool
	examine  func(context.Context) sandbox.Death
	fail     func(error)
}

// run fails the instance unless ctx ends within the timeout.
func (w watchdog) run(ctx context.Context, symptom string) {
	for w.timedOut(ctx) {
		finding := w.examine(ctx)
		// There is no finding if the sandbox has just been put to sleep, or has died.
		if ctx.Err() == nil && finding.Cause != "" {
			finding.Detail = fmt.Sprintf("%s for %.0f seconds: %s", symptom, w.timeout.Seconds(), finding.Detail)
			w.fail(failureOf(finding))
			return
		}
	}
}

// timedOut reports whether the guest was able to run for the whole timeout before ctx ended. It counts
// ticks, not time, so that a stall of the driver itself is not held against the guest.
func (w watchdog) timedOut(ctx context.Context) bool {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	var waited, before time.Duration
	// The first reading waits for the first tick, so that a call that is answered at once does not pay for one.
	for first := true; waited < w.timeout; first = false {
		select {
		case <-ctx.Done():
			return false
		case <-tick.C:
		}
		withheld := w.withheld()
		if !first && !w.stopped() {
			waited += max(0, time.Second-(withheld-before))
		}
		before = withheld
	}
	return true
}
