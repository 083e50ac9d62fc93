package driver

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/driver/internal/tasklog"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// overtime is how long after the grace period a save that is under way may take. Nomad leaves it to
// the driver to keep time, and a late slot does less harm than a lost lease.
const overtime = 30 * time.Second

var errStopping = api.Errorf(api.CodeUnavailable, "the node's driver is stopping")

// slotTask is a slot as Nomad sees it. The slot's phases are in package slots.
type slotTask struct {
	host *taskHost
	spec TaskSpec
	slot *slots.Slot
	log  *slotLog
	// stopped is closed when the task has ended, and retired once it has been cleaned up after.
	stopped, retired chan struct{}
}

func (h *taskHost) startSlot(ctx context.Context, spec TaskSpec) (t *slotTask, err error) {
	err = h.presence.ClaimPool(ctx, spec.Config.Pool, slots.Job{Namespace: spec.Namespace, ID: spec.JobID}, func() (err error) {
		if err := h.records.save(taskRecord{Spec: spec}); err != nil {
			return err
		}
		if t, err = h.newSlot(spec); err != nil {
			return errors.Join(err, h.records.remove(spec.ID))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	t.log.Announce("Offering a slot of pool %s", spec.Config.Pool)
	h.workers.Go(t.run)
	h.presence.Resolve(ctx, t.slot.Template())
	return t, nil
}

// newSlot refuses a task whose log or egress cannot be set up.
func (h *taskHost) newSlot(spec TaskSpec) (*slotTask, error) {
	stdout, err := tasklog.Open(spec.AllocDir, spec.Name, "stdout")
	if err != nil {
		return nil, err
	}
	network, err := h.networks.open(spec, false)
	if err != nil {
		return nil, errors.Join(err, stdout.Close())
	}
	// `nomad alloc logs` follows both streams, and fails on one that has no file.
	if stderr, err := tasklog.Open(spec.AllocDir, spec.Name, "stderr"); err == nil {
		_ = stderr.Close() // nothing was written
	}
	return h.addSlot(spec, network, stdout), nil
}

// loadSlot takes over a slot of an earlier driver. It may have a lease, which must not be lost for a
// file that cannot be read just now, so its log and its ca_file are opened when they are needed.
// The caller must start run once the leases are loaded. A stop that was under way then gets its whole grace again.
func (h *taskHost) loadSlot(r taskRecord) (*slotTask, error) {
	network, err := h.networks.open(r.Spec, true)
	if err != nil {
		return nil, err
	}
	t := h.addSlot(r.Spec, network, nil)
	if r.Exit != nil {
		h.slots.Stop(t.slot)
		close(t.stopped)
		close(t.retired)
	} else if r.Grace != nil {
		h.slots.Close(t.slot, *r.Grace)
	}
	return t, nil
}

func (h *taskHost) addSlot(spec TaskSpec, network *egress.Pool, stdout *tasklog.Log) *slotTask {
	config, base := spec.Config, spec.origin("")
	log := &slotLog{spec: spec, events: &h.events, file: stdout}
	index, _ := strconv.Atoi(spec.Env["NOMAD_ALLOC_INDEX"]) // it only breaks ties
	slot := h.slots.Add(slots.Spec{
		TaskID: spec.ID, AllocID: spec.AllocID, NodeName: spec.NodeName, Job: slots.Job{Namespace: spec.Namespace, ID: spec.JobID},
		Index: index, Base: base, Weight: spec.CPUMHz, Env: spec.leaseEnv(), Network: network, Log: log,
		Pool: nodeapi.Pool{
			Name: config.Pool, Tenant: spec.tenant(), Runtime: config.Runtime, Template: config.Template, Shape: base.PublicShape(),
			Secrets: len(config.Secrets) > 0, GPUs: len(spec.Grant.IDs()), NodeClass: h.nodeClass,
		},
	})
	return &slotTask{host: h, spec: spec, slot: slot, log: log, stopped: make(chan struct{}), retired: make(chan struct{})}
}

// Stop closes the slot, moves its lease within grace, and returns when the slot has stopped. A repeat
// waits for the first, unless it has no grace. The work goes on if ctx ends, and under the next driver.
func (t *slotTask) Stop(ctx context.Context, _ syscall.Signal, grace time.Duration) error {
	t.host.slots.Close(t.slot, grace)
	select {
	case <-t.retired:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-t.host.workers.Ctx.Done():
		return errStopping
	}
}

// run waits for the slot to be closed, and then takes it to stopped, unless the driver stops first.
func (t *slotTask) run() {
	h, ctx := t.host, t.host.workers.Ctx
	select {
	case grace := <-t.slot.Closed():
		t.moveLease(ctx, grace)
	case <-t.stopped: // under an earlier driver
		return
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return
	}
	defer close(t.retired)
	h.slots.Stop(t.slot)
	close(t.stopped)

	h.networks.close(t.slot.Network)
	if err := h.records.save(taskRecord{Spec: t.spec, Exit: &Exit{}}); err != nil {
		h.log.Error("a slot's end was not recorded", "task", t.spec.ID, "error", err)
	}
	if err := h.presence.ReleasePool(ctx, t.spec.Config.Pool); err != nil {
		h.log.Warn("a pool's name is still claimed by this node", "error", err)
	}
}

func (t *slotTask) moveLease(ctx context.Context, grace time.Duration) {
	l, hurried := t.host.slots.Lease(t.slot), t.slot.Hurried()
	if l == nil {
		return
	}
	why := "gave it no time to move"
	if hurried.Err() == nil && ctx.Err() == nil {
		if err := t.host.records.save(taskRecord{Spec: t.spec, Grace: &grace}); err != nil {
			t.host.log.Error("a slot's stop would not outlast the driver", "task", t.spec.ID, "error", err)
		}
		t.log.Announce("Moving lease %s within %v", l.ID, grace)
		select {
		case <-l.Move(grace):
		case <-hurried.Done():
		case <-ctx.Done():
		case <-time.After(grace + overtime):
			why = "it was not saved within the job's kill_timeout"
		}
	}
	if ctx.Err() != nil {
		return
	}
	l.Evict(why)
	if l.Over() {
		l.Wait()
	}
	if view := l.View(); view.State == api.StateEnded && view.Reason == api.ReasonDrained {
		t.log.Announce("Lease %s was not moved: %q", l.ID, view.Detail)
	}
}

func (t *slotTask) Wait(ctx context.Context) (Exit, error) {
	select {
	case <-t.stopped:
		return Exit{}, nil
	case <-ctx.Done():
		return Exit{}, ctx.Err()
	}
}

func (t *slotTask) Signal(context.Context, syscall.Signal) error {
	return errors.New("a slot has no command to signal; the processes in it belong to its lease")
}

func (t *slotTask) Usage() sandbox.Usage {
	if l := t.host.slots.Lease(t.slot); l != nil {
		if inst := l.Instance(); inst != nil {
			return inst.Gauge().Usage
		}
	}
	return sandbox.Usage{}
}

// Exec runs in the lease's sandbox. A free slot lends a sandbox that is thrown away afterwards.
func (t *slotTask) Exec(ctx context.Context, session Session) (exit Exit, err error) {
	h := t.host
	if l := h.slots.Lease(t.slot); l != nil {
		err = l.Do(ctx, func(inst *instance.Instance, agent *guest.Client) (err error) {
			exit, err = session.run(ctx, inst, agent, api.Program{Env: l.Env})
			return err
		})
		return exit, err
	}
	origin, known := h.slots.IdleOrigin(t.slot)
	if !known {
		return Exit{}, fmt.Errorf("template %q does not exist yet", t.spec.Config.Template)
	}
	inst, err := h.spares.Take(ctx, origin, t.spec.CPUMHz)
	if err != nil {
		return Exit{}, err
	}
	defer h.networks.connect(inst, t.slot.Network, t.spec)()
	exit, err = session.runIn(ctx, inst, api.Program{Env: t.slot.Env})
	return exit, errors.Join(err, inst.Kill(context.WithoutCancel(ctx)))
}

func (t *slotTask) Detach() {
	t.host.networks.close(t.slot.Network)
	t.log.close()
}

// slotLog writes what happens to a slot to its task's stdout. It implements slots.Log.
type slotLog struct {
	spec   TaskSpec
	events *events

	mu     sync.Mutex
	file   *tasklog.Log // nil until it has been opened
	closed bool
}

func (l *slotLog) Note(format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.file == nil && !l.closed {
		l.file, _ = tasklog.Open(l.spec.AllocDir, l.spec.Name, "stdout") // the next line tries again
	}
	if l.file == nil {
		return
	}
	line := fmt.Sprintf(format, args...)
	_, _ = fmt.Fprintln(l.file, time.Now().UTC().Format("2006-01-02T15:04:05.000Z"), line) // no lease depends on the log
}

func (l *slotLog) Announce(format string, args ...any) {
	l.Note(format, args...)
	l.events.emit(l.spec, format, args...)
}

func (l *slotLog) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	if l.file != nil {
		_ = l.file.Close() // every line was written when it was made
	}
}
