package agent

import (
	"context"
	"errors"
	"io"
	"os"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

var commandHandlers = handlers{
	guest.OpRun:        with((*agent).run),
	guest.OpWait:       with((*agent).wait),
	guest.OpStart:      with((*agent).start),
	guest.OpOutput:     with((*agent).output),
	guest.OpInput:      acked((*agent).input),
	guest.OpResize:     acked((*agent).resize),
	guest.OpSignal:     acked((*agent).signal),
	guest.OpKill:       acked((*agent).kill),
	guest.OpKillAll:    acked((*agent).killAll),
	guest.OpGiveBack:   acked((*agent).giveBack),
	guest.OpForget:     acked((*agent).forget),
	guest.OpEndSession: acked((*agent).endSession),
	guest.OpProcesses:  with((*agent).processes),
	guest.OpBusy:       replied((*agent).busy),
}

var outputTypes = [2]wire.Type{wire.TypeStdout, wire.TypeStderr}

// launch reads a command's stdin from the call, and starts or joins the command.
func (a *agent) launch(req *request, spec guest.Command, background bool) (_ *command, err error) {
	// The host sends all of it before it reads an answer, a refusal too.
	if spec.Stdin, err = io.ReadAll(req.Body()); err != nil {
		return nil, err
	}
	switch {
	case spec.ID == "" || len(spec.ID) > guest.MaxID || len(spec.Session) > guest.MaxID:
		return nil, refuse(guest.KindInvalid, "a command needs an id, and ids and session names have at most %d bytes", guest.MaxID)
	case spec.MaxOutput < 0:
		return nil, refuse(guest.KindInvalid, "the limit on output is negative")
	case spec.Session != "" && (background || spec.Script == "" && len(spec.Argv) > 0):
		return nil, refuse(guest.KindInvalid, "a session runs scripts in the foreground, not argv or background processes")
	case spec.Session != "" && req.view != nil:
		return nil, refuse(guest.KindInvalid, "the private view has no sessions")
	case !background && (spec.OpenStdin || spec.TTY != nil):
		return nil, refuse(guest.KindInvalid, "only a background process can have an open stdin or a terminal")
	}
	return a.commands.launch(req.ctx, spec, background, req.view)
}

func (a *agent) run(req *request, spec guest.Command) error {
	c, err := a.launch(req, spec, false)
	if err != nil {
		return err
	}
	return sendResult(req, c, spec.MaxOutput)
}

func (a *agent) wait(req *request, target guest.Target) error {
	c, err := a.commands.find(target.ID)
	if err != nil {
		return err
	}
	return sendResult(req, c, target.MaxOutput)
}

func sendResult(req *request, c *command, maxOutput int) error {
	if err := await(req.ctx, c.done); err != nil {
		return err
	}
	outcome := guest.Outcome{Exit: c.exit, Truncated: c.cutShort, OOMVictims: c.victims, SessionEnded: c.sessionEnded}
	for i := range c.buffers {
		truncated, err := c.buffers[i].ends(int64(max(maxOutput, 0)), func(offset int64, data []byte) error {
			req.PutOutput(outputTypes[i], offset, data)
			return req.Spill()
		})
		if err != nil {
			return err
		}
		outcome.Truncated = outcome.Truncated || truncated
	}
	req.PutJSON(wire.TypeValue, outcome)
	return nil
}

func (a *agent) start(req *request, spec guest.Command) error {
	c, err := a.launch(req, spec, true)
	if err == nil {
		req.PutJSON(wire.TypeValue, c.describe())
	}
	return err
}

// findBackground is find for the ops that only a Start-ed command has.
func (a *agent) findBackground(id string) (*command, error) {
	c, err := a.commands.find(id)
	if err == nil && !c.background {
		return nil, refuse(guest.KindNotFound, "no background process has the id %q", id)
	}
	return c, err
}

func (a *agent) output(req *request, target guest.Target) error {
	c, err := a.findBackground(target.ID)
	if err != nil {
		return err
	}
	if target.Stdout < 0 || target.Stderr < 0 {
		return refuse(guest.KindInvalid, "an offset is negative")
	}
	defer c.addReader()()
	offsets := [2]int64{target.Stdout, target.Stderr}
	for c.queueOutput(req, &offsets) {
		if err := req.Flush(); err != nil {
			return err
		}
	}
	if err := req.ctx.Err(); err != nil {
		return err
	}
	req.PutJSON(wire.TypeValue, c.exit)
	return nil
}

// queueOutput waits for output at offsets, queues some and moves them on. It returns false when no
// more will come or the call has ended.
func (c *command) queueOutput(req *request, offsets *[2]int64) (queued bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for req.ctx.Err() == nil {
		for i := range c.buffers {
			b := &c.buffers[i]
			at, data := b.next(offsets[i])
			if len(data) > 0 {
				req.PutOutput(outputTypes[i], at, data)
				offsets[i], queued = at+int64(len(data)), true
			}
			if sent := min(offsets[i], b.size()); sent > b.sent {
				b.sent = sent
				c.announce()
			}
		}
		if queued || c.finished() {
			break
		}
		c.awaitChange(req.ctx)
	}
	return queued
}

func (a *agent) input(req *request, target guest.Target) error {
	c, err := a.findBackground(target.ID)
	if err != nil {
		return err
	}
	notOpen := refuse(guest.KindConflict, "the stdin of process %q is not open", c.id)
	if c.stdio.input == nil {
		return notOpen
	}
	err = c.feed(req.ctx, req.Body(), target.CloseAfter)
	if errors.Is(err, os.ErrClosed) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.EIO) {
		return notOpen
	}
	return err
}

// feed copies body to stdin. It takes turns with other writers piece by piece, since a body may be
// a keyboard that stays silent for hours.
func (c *command) feed(ctx context.Context, body io.Reader, closeAfter bool) error {
	buf := make([]byte, 32<<10)
	for {
		n, err := body.Read(buf)
		switch {
		case errors.Is(err, io.EOF) && closeAfter:
			return c.withInput(ctx, c.stdio.closeInput)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		err = c.withInput(ctx, func() error {
			_, err := c.stdio.input.Write(buf[:n])
			return err
		})
		if err != nil {
			return err
		}
	}
}

// withInput runs write as the only writer of stdin, and interrupts it when ctx is done.
func (c *command) withInput(ctx context.Context, write func() error) error {
	select {
	case c.feeding <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-c.feeding }()
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = c.stdio.input.SetWriteDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	err := write()
	if !stop() {
		<-interrupted
		_ = c.stdio.input.SetWriteDeadline(time.Time{})
	}
	return err
}

func (a *agent) resize(_ *request, target guest.Target) error {
	c, err := a.findBackground(target.ID)
	if err != nil {
		return err
	}
	if !c.stdio.terminal {
		return refuse(guest.KindConflict, "process %q has no terminal", c.id)
	}
	if err := c.stdio.resize(guest.Size{Rows: target.Rows, Cols: target.Cols}); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}

func (a *agent) signal(_ *request, target guest.Target) error {
	const lastSignal = 64
	if target.Signal < 0 || target.Signal > lastSignal {
		return refuse(guest.KindInvalid, "there is no signal %d", target.Signal)
	}
	c, err := a.commands.find(target.ID)
	if err == nil {
		a.commands.signalGroup(c, syscall.Signal(target.Signal))
	}
	return err
}

func (a *agent) kill(req *request, target guest.Target) error {
	c, err := a.commands.find(target.ID)
	if err != nil {
		return err
	}
	// It runs to its end even if the call is cancelled, or processes would be left stopped.
	return a.commands.kill(context.WithoutCancel(req.ctx), c)
}

func (a *agent) killAll(req *request, _ struct{}) error { return a.commands.killAll(req.ctx) }

func (a *agent) endSession(req *request, name string) error {
	return a.commands.endSession(req.ctx, name)
}

func (a *agent) forget(_ *request, ids []string) error {
	// What the agent holds counts against the guest's memory, and goes into every snapshot.
	if a.commands.forget(ids) > 4<<20 {
		debug.FreeOSMemory()
	}
	return nil
}

func (a *agent) processes(req *request, _ struct{}) error {
	list := a.commands.background()
	req.PutJSON(wire.TypeValue, len(list))
	for _, c := range list {
		req.PutJSON(wire.TypeValue, c.describe())
		if err := req.Spill(); err != nil {
			return err
		}
	}
	return nil
}

func (a *agent) busy(*request, struct{}) (any, error) { return a.commands.busy() }
