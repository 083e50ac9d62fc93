package instance

import (
	"context"
	"encoding/base64"
	"math/rand/v2"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

const (
	// checkEvery is the longest time between two checks of a timeout. finestWait is the shortest, since a timeout
	// barely advances while a command gets no CPU.
	checkEvery = time.Second
	finestWait = 10 * time.Millisecond
)

// Finished is what the agent said of a command, and what the node saw.
type Finished struct {
	guest.Result
	TimedOut bool
	// Waited is for how long other work kept the command from the CPU.
	Waited time.Duration
}

// Await calls wait for the agent's command id, and kills the command once it has used up limit. progress is told
// at each check what is left of that. The guest is not trusted with the clock, nor to obey: if the command will not
// end, the sandbox does.
func (inst *Instance) Await(
	id string, limit time.Duration, wait func(context.Context) (guest.Result, error), progress func(left, waited time.Duration),
) (Finished, error) {
	timer := inst.StartTimer()
	finished, late := make(chan struct{}), make(chan bool)
	go func() {
		expired := timer.outlasts(limit, finished, progress)
		if expired {
			inst.killCommand(id, finished)
		}
		late <- expired
	}()
	result, err := wait(inst.life)
	close(finished)
	timedOut := <-late && result.Exit.Killed
	_, waited := timer.Read()
	return Finished{Result: result, TimedOut: timedOut, Waited: waited}, err
}

func (inst *Instance) killCommand(id string, finished <-chan struct{}) {
	_ = inst.WithWatchdog(func(ctx context.Context) error { // a failure ends the sandbox, which ends the wait
		for {
			_ = inst.agent.Kill(ctx, id) // repeated, since the command may not have reached the agent yet
			select {
			case <-finished:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(100 * time.Millisecond):
			}
		}
	})
}

// Describe makes a result of a command, given the sandbox's counters before and after it. The caller fills in
// ID, DurationMS, Disturbed and Step.
func (inst *Instance) Describe(f Finished, before, after sandbox.Usage, encoding api.Encoding) api.ExecResult {
	result := api.ExecResult{
		Stdout:       encode(f.Stdout, encoding),
		Stderr:       encode(f.Stderr, encoding),
		Encoding:     encoding,
		TimedOut:     f.TimedOut,
		Truncated:    f.Truncated,
		CPUMS:        max(0, after.CPU()-before.CPU()).Milliseconds(),
		CPUWaitMS:    f.Waited.Milliseconds(),
		SessionEnded: f.SessionEnded,
	}
	killed := f.Exit.Code == 128+int(syscall.SIGKILL)
	result.OOMKilled = f.Exit.OOMKilled || killed && !f.TimedOut && after.OOMKills > before.OOMKills
	result.OOMVictims = inst.Victims(f.OOMVictims, result.OOMKilled, after)
	if !f.TimedOut {
		result.ExitCode = &f.Exit.Code
	}
	if f.Exit.Signal != 0 {
		result.Signal = &f.Exit.Signal
	}
	return result
}

func encode(data []byte, encoding api.Encoding) string {
	if encoding == api.EncodingBase64 {
		return base64.StdEncoding.EncodeToString(data)
	}
	return strings.ToValidUTF8(string(data), "\uFFFD")
}

// sandboxClocks are the totals of time that no timeout counts. An instance has them.
type sandboxClocks interface {
	FrozenTime() time.Duration
	Withheld() time.Duration
}

// Timer measures the time for which a guest has had its sandbox. It stands while the node has frozen the
// sandbox, and while other work keeps the sandbox from the CPU.
type Timer struct {
	clocks sandboxClocks
	began  time.Time
	// frozen and cpuWait are the sandbox's totals at the start.
	frozen, cpuWait time.Duration
}

// StartTimer returns a Timer that counts from now.
func (inst *Instance) StartTimer() Timer { return startTimer(inst) }

func startTimer(clocks sandboxClocks) Timer {
	return Timer{clocks: clocks, cpuWait: clocks.Withheld(), frozen: clocks.FrozenTime(), began: time.Now()}
}

// Read returns the time that counts against the guest, and the time for which it has waited for the CPU.
func (t Timer) Read() (counted, waited time.Duration) {
	cpuWait := t.clocks.Withheld() - t.cpuWait
	free := time.Since(t.began) - (t.clocks.FrozenTime() - t.frozen)
	cpuWait = min(cpuWait, max(free, 0)) // the first reading may reach back to before the start
	return free - cpuWait, cpuWait
}

// outlasts reports whether the timer reaches limit before finished is closed.
func (t Timer) outlasts(limit time.Duration, finished <-chan struct{}, progress func(left, waited time.Duration)) bool {
	for left := limit; left > 0; {
		select {
		case <-finished:
			return false
		case <-time.After(min(max(left, finestWait), checkEvery/2+rand.N(checkEvery/2))): // the guest must not foresee a reading
		}
		counted, waited := t.Read()
		left = limit - counted
		progress(left, waited)
	}
	return true
}
