package instance

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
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

// watchChannel ends the box when its channel breaks, and closes the channel when the box ends.
func (b *Instance) watchChannel() {
	select {
	case <-b.agent.Done():
		b.blameChannel(b.agent.Err())
	case <-b.life.Done():
	}
	_ = b.agent.Close() // nothing more will be said on it
}

// blameChannel ends the box over a broken channel. Only the sandbox writes to the channel, so what breaks the
// protocol shows the guest's hand. A channel that merely fails shows nothing.
func (b *Instance) blameChannel(err error) {
	if errors.Is(err, guest.ErrProtocol) {
		b.endUnlessDead(&Failure{Reason: api.ReasonGuestDied, Detail: err.Error()})
		return
	}
	// A sandbox that is dying closes its channel first, and a large one can take long over the rest.
	b.watchSilence(b.life, "the channel to the agent was broken ("+err.Error()+")")
}

// endUnlessDead ends the box over a symptom. A dying sandbox shows it too, and then the runtime has
// the last word on the cause.
func (b *Instance) endUnlessDead(symptom *Failure) {
	select {
	case <-b.life.Done():
	case <-time.After(deathLag):
		b.end(symptom)
	}
}

// WithWatchdog runs a call that a sound agent answers at once. If it does not, the box fails. Without this a policy
// could escape its reward by hanging.
func (b *Instance) WithWatchdog(call func(context.Context) error) error {
	waiting, answered := context.WithCancel(b.life)
	var watchdog sync.WaitGroup
	watchdog.Go(func() { b.watchSilence(waiting, "the agent did not answer") })
	err := call(b.life)
	answered()
	watchdog.Wait()
	if cause := b.Err(); err != nil && cause != nil {
		return cause
	}
	return err
}

// watchSilence ends the box unless ctx ends within its patience. The runtime says who is to blame.
func (b *Instance) watchSilence(ctx context.Context, symptom string) {
	for b.losePatience(ctx) {
		finding := b.sandbox.Examine(ctx)
		// There is no finding if we have just put the sandbox to sleep, or if it has died.
		if ctx.Err() == nil && finding.Cause != "" {
			finding.Detail = fmt.Sprintf("%s for %.0f seconds: %s", symptom, b.patience.Seconds(), finding.Detail)
			b.end(failureOf(finding))
			return
		}
	}
}

// losePatience reports whether the guest has had the box's patience to run in before ctx ended. It counts
// ticks, not time, so that a stall of the driver itself is not held against the guest.
func (b *Instance) losePatience(ctx context.Context) bool {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	var waited, before time.Duration
	// The first tick only takes a reading, which would cost a call that is answered at once too much.
	for first := true; waited < b.patience; first = false {
		select {
		case <-ctx.Done():
			return false
		case <-tick.C:
		}
		withheld := b.Withheld()
		if !first && !b.still() {
			waited += max(0, time.Second-(withheld-before))
		}
		before = withheld
	}
	return true
}
