package qemu

import (
	"context"
	"encoding/json"
	"errors"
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
		detail, ok := control.LastWords(console)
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
		if line = state.OneLine(line); line != "" && !strings.Contains(line, "warning:") {
			return ": " + line
		}
	}
	return ""
}
