package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/qmp"
)

// exitGrace is how long a QEMU whose monitor has closed gets to exit by itself.
const exitGrace = 10 * time.Second

// watch starts the goroutines that wait for QEMU's exit, and bring it about when its guest has stopped.
// They end then, or at Detach.
func (b *qemuSandbox) watch() {
	b.watched = true
	b.Watchers.Go(func() {
		if b.qemu.Wait(b.Attached) != nil {
			return
		}
		if b.volumes != nil {
			_ = b.volumes.Close() // No file changes after Done is closed.
		}
		death := b.judge()
		if death.Cause == sandbox.CauseCrash {
			b.log.Error("sandbox crashed", "detail", death.Detail)
		}
		b.Settle(death)
	})
	if b.monitor != nil {
		b.Watchers.Go(b.supervise)
		b.Watchers.Go(b.retryWrites)
	}
}

func (b *qemuSandbox) supervise() {
	var unserved <-chan struct{}
	if b.volumes != nil {
		unserved = b.volumes.Done()
	}
	monitorClosed := b.monitor.Done()
	var overdue <-chan time.Time
	for {
		select {
		case <-b.Attached.Done():
			return
		case <-b.Done():
			return
		case <-b.monitor.Changed():
			// A QEMU that sleeps answers once it is woken. After any other error, another case follows.
			_, err := b.checkStatus(b.Attached)
			for errors.Is(err, errSilent) {
				b.log.Debug("waiting for QEMU to say why its machine stopped or resumed")
				_, err = b.checkStatus(b.Attached)
			}
		case <-unserved:
			unserved = nil
			if errors.Is(b.volumes.Err(), channel.ErrProtocol) {
				b.killFor(sandbox.CauseGuest, "the guest garbled the stream that carries its volumes")
			}
		case <-monitorClosed:
			monitorClosed, overdue = nil, time.After(exitGrace)
		case <-overdue:
			b.killFor(sandbox.CauseCrash, "QEMU's monitor failed")
		}
	}
}

// checkStatus returns the machine's status. It ends QEMU if its machine has stopped for good, and then returns state.ErrDead.
func (b *qemuSandbox) checkStatus(ctx context.Context) (string, error) {
	var machine struct{ Status string }
	if err := b.command(ctx, "query-status", nil, &machine); err != nil {
		return "", err
	}
	switch machine.Status {
	case "shutdown", "guest-panicked":
		var console []byte
		if err := b.command(ctx, "ringbuf-read", qmp.Args{"device": consoleID, "size": consoleBytes, "format": "base64"}, &console); err != nil {
			return "", err
		}
		detail, ok := control.StopReason(console)
		if !ok {
			detail = "the guest reset or powered off its machine"
		}
		b.killFor(sandbox.CauseGuest, detail)
	case "internal-error":
		b.killFor(sandbox.CauseCrash, "KVM cannot run the guest"+b.firstError())
	case statusDiskFull:
		select {
		case b.stalled <- struct{}{}:
		default:
		}
		return machine.Status, nil
	default:
		return machine.Status, nil
	}
	return machine.Status, state.ErrDead
}

// verdict is why the runtime ended a QEMU. It is stored first, so that a later process finds the same cause.
type verdict struct {
	Cause  sandbox.Cause `json:"cause"`
	Detail string        `json:"detail"`
}

// killFor kills QEMU. The first verdict stands.
func (b *qemuSandbox) killFor(cause sandbox.Cause, detail string) {
	if cause == sandbox.CauseGuest && b.diskErrors.count.Load() > 0 {
		cause, detail = sandbox.CauseCrash, "after the node's disk was full, "+detail
	}
	v := &verdict{cause, detail}
	if !b.verdict.CompareAndSwap(nil, v) {
		return
	}
	if err := errors.Join(state.WriteJSON(b.Path(deathFile), v), b.qemu.Kill()); err != nil {
		b.log.Warn("cannot record or end a sandbox that has stopped", "error", err)
	}
}

// judge uses only what stays on the host after a death, and no exit status. So its verdict is the same
// whether QEMU was our child, was adopted, or died while nobody watched.
func (b *qemuSandbox) judge() sandbox.Death {
	var stored verdict
	if data, err := os.ReadFile(b.Path(deathFile)); err == nil && json.Unmarshal(data, &stored) == nil {
		return sandbox.Death(stored)
	}
	// After a reboot the cgroup is gone, and with no other evidence the verdict is a crash.
	kills, _ := b.record.Cgroup.OOMKills()
	switch v, words := b.verdict.Load(), b.firstError(); {
	case v != nil:
		return sandbox.Death(*v)
	case kills.Node > 0:
		return sandbox.Death{Cause: sandbox.CauseNodeOOM, Detail: "the node ran out of memory and killed the sandbox"}
	case kills.Own > 0:
		return sandbox.Death{Cause: sandbox.CauseOOM, Detail: "the sandbox passed its memory limit"}
	case b.killing.Load():
		return sandbox.Death{Cause: sandbox.CauseKilled, Detail: "the sandbox was killed on request"}
	case words != "":
		return sandbox.Death{Cause: sandbox.CauseCrash, Detail: "QEMU failed" + words}
	default:
		return sandbox.Death{Cause: sandbox.CauseCrash, Detail: "QEMU crashed or was killed from the host"}
	}
}

// firstError returns QEMU's first error, which is nearest to the cause, after a colon.
func (b *qemuSandbox) firstError() string {
	for line := range strings.Lines(state.ReadStderr(b.stderr)) {
		line = state.OneLine(line)
		if line != "" && !strings.Contains(line, "warning:") {
			return ": " + line
		}
	}
	return ""
}

// answerLimit bounds a step that should take a moment, so that neither a guest nor a QEMU that it has
// taken over can drag it out.
const answerLimit = time.Minute

var errSilent = errors.New("no answer in time")

// withAnswerLimit fails with errSilent if call takes longer than answerLimit.
func withAnswerLimit(ctx context.Context, call func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	err := call(limited)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return errSilent
	}
	return err
}

// command calls QEMU's monitor.
func (b *qemuSandbox) command(ctx context.Context, name string, args qmp.Args, result any) error {
	err := withAnswerLimit(ctx, func(ctx context.Context) error { return b.monitor.Call(ctx, name, args, result) })
	if errors.Is(err, errSilent) {
		return fmt.Errorf("QEMU's %s: %w", name, err)
	}
	return err
}

// callInit makes a call to init that a sound guest always answers.
func (b *qemuSandbox) callInit(ctx context.Context, verb string, call func(context.Context) error) error {
	return b.blame(ctx, verb, withAnswerLimit(ctx, call))
}

// blame ends a guest that has kept its init from answering. As a mere error that would count as the
// platform's fault, and spare the guest the score of its episode. The host must be well for the guest to be blamed.
func (b *qemuSandbox) blame(ctx context.Context, verb string, err error) error {
	if !errors.Is(err, errSilent) && !errors.Is(err, control.ErrProtocol) {
		return err
	}
	if _, err := b.checkStatus(ctx); err != nil {
		return err
	}
	finding := state.GuestFault(state.OneLine(err.Error()))
	if errors.Is(err, errSilent) {
		finding = b.diagnose(ctx)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	b.killFor(finding.Cause, fmt.Sprintf("the guest did not %s: %s", verb, finding.Detail))
	return state.ErrDead
}

// explain turns the error of a link that broke into the death that broke it.
func (b *qemuSandbox) explain(ctx context.Context, err error) error {
	if !errors.Is(err, state.ErrDead) && !errors.Is(err, qmp.ErrClosed) && !errors.Is(err, control.ErrBroken) {
		return err
	}
	select {
	case <-b.Done():
	case <-b.Attached.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	if death := b.Death(); death.Cause != "" {
		return fmt.Errorf("%w: %s", state.ErrDead, death.Detail)
	}
	return state.ErrDetached
}

const (
	// examineLimit is how long QEMU gets to say whether its machine runs.
	examineLimit = 10 * time.Second
	// volumeLimit is how long the host may take over one request for a volume before it counts as stuck.
	volumeLimit = 3 * time.Second
)

func (b *qemuSandbox) Examine(ctx context.Context) sandbox.Death {
	b.Still.Lock()
	defer b.Still.Unlock()
	if b.alive() != nil || b.Asleep.Load() {
		return sandbox.Death{}
	}
	if _, err := os.Stat(b.Path(frozenMark)); err == nil {
		return state.PlatformFault("the guest was left frozen after a snapshot")
	}
	return b.diagnose(ctx)
}

// diagnose looks for a fault in each thing that the host gives a machine: its CPUs, its disk and its volumes.
// If all are well, the cause lies inside. It does not ask the guest, whose root can make its kernel say anything.
func (b *qemuSandbox) diagnose(ctx context.Context) sandbox.Death {
	threads := state.Observe(ctx, b.record.Cgroup)
	switch {
	case len(threads.Stopped) > 0:
		return state.PlatformFault("the host has stopped QEMU")
	case threads.Stuck:
		return state.PlatformFault("QEMU is frozen, or stuck on the node's disk")
	case b.volumes != nil && b.volumes.LongestWait() > volumeLimit:
		return state.PlatformFault("a volume does not answer")
	}
	ctx, cancel := context.WithTimeout(ctx, examineLimit)
	defer cancel()
	var machine struct{ Status string }
	switch err := b.monitor.Call(ctx, "query-status", nil, &machine); {
	case err != nil:
		return state.PlatformFault("QEMU does not answer")
	case machine.Status == statusDiskFull || b.diskErrors.count.Load() > 0:
		return state.PlatformFault("the node's disk was full")
	case machine.Status == "shutdown" || machine.Status == "guest-panicked":
		return state.GuestFault("the guest stopped its machine")
	case machine.Status != "running":
		return state.PlatformFault("QEMU has stopped the machine: " + state.OneLine(machine.Status))
	case threads.Running > 0:
		return state.GuestFault("the guest keeps its machine busy, and has starved its agent or hung its kernel")
	default:
		return state.GuestFault("the machine runs and waits for nothing on the host, so the guest has blocked its agent or halted its kernel")
	}
}
