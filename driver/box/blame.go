package box

import (
	"context"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/sandbox"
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
func (b *Box) watchChannel() {
	select {
	case <-b.agent.Done():
		b.blameChannel(b.agent.Err())
	case <-b.life.Done():
	}
	_ = b.agent.Close() // nothing more will be said on it
}

// blameChannel ends the box over a broken channel. If the sandbox lives on, only the guest can have broken it.
func (b *Box) blameChannel(err error) {
	b.endUnlessDead(&Failure{Reason: api.ReasonGuestDied, Detail: err.Error()})
}

// endUnlessDead ends the box over a symptom. A dying sandbox shows it too, and then the runtime has
// the last word on the cause.
func (b *Box) endUnlessDead(symptom *Failure) {
	select {
	case <-b.life.Done():
	case <-time.After(deathLag):
		b.end(symptom)
	}
}

// Insist runs a call that a sound agent answers at once. If it does not, the guest has stopped or
// starved its agent, and the box fails. Without this a policy could escape its reward by hanging.
func (b *Box) Insist(call func(context.Context) error) error {
	answered := make(chan struct{})
	clock := make(chan struct{})
	go func() {
		defer close(clock)
		b.losePatience(answered)
	}()
	err := call(b.life)
	close(answered)
	<-clock
	if cause := b.Err(); err != nil && cause != nil {
		return cause
	}
	return err
}

// losePatience counts ticks, not time, so that a stall of the driver itself is not held against the guest.
func (b *Box) losePatience(answered <-chan struct{}) {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for waited := time.Duration(0); waited < b.patience; {
		select {
		case <-answered:
			return
		case <-tick.C:
			if !b.still() {
				waited += time.Second
			}
		}
	}
	b.end(&Failure{Reason: api.ReasonGuestDied, Detail: fmt.Sprintf("the agent did not answer for %.0f seconds", b.patience.Seconds())})
}
