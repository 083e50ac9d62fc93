package envd

import (
	"bytes"
	"context"
	"errors"
	"io"

	"github.com/paddock-rl/paddock/api"
)

type input struct {
	Stdin []byte `json:"stdin"`
	Pty   []byte `json:"pty"`
}

type inputRequest struct {
	selection
	Input input `json:"input"`
}

func (c *call) sendInput(ctx context.Context, req inputRequest) (empty, error) {
	p, err := c.find(ctx, req.Process, false)
	if err != nil {
		return empty{}, err
	}
	return empty{}, c.write(ctx, p, req.Input)
}

func (c *call) write(ctx context.Context, p api.Process, in input) error {
	c.committed = true
	return c.API.Input(ctx, c.Lease, p.ID, bytes.NewReader(append(in.Stdin, in.Pty...)), false)
}

// streamInput takes a message that names a process, and then its input.
func (c *call) streamInput(ctx context.Context) error {
	var first struct {
		Start *selection `json:"start"`
	}
	if err := decode(c.message, &first); err != nil {
		return err
	} else if first.Start == nil {
		return failf(invalidArgument, "the first message of the stream must be start")
	}
	p, err := c.find(ctx, first.Start.Process, false)
	if err != nil {
		return err
	}
	for {
		message, err := c.readMessage()
		if errors.Is(err, io.EOF) {
			return c.stream.sendLast(empty{})
		}
		var next struct {
			Data *inputRequest `json:"data"` // nil in a keepalive
		}
		if err == nil {
			err = decode(message, &next)
		}
		if err == nil && next.Data != nil {
			err = c.write(ctx, p, next.Data.Input)
		}
		if err != nil {
			return err
		}
	}
}

func (c *call) closeStdin(ctx context.Context, req selection) (empty, error) {
	p, err := c.find(ctx, req.Process, false)
	if err != nil {
		return empty{}, err
	}
	return empty{}, c.API.Input(ctx, c.Lease, p.ID, nil, true)
}

type signalRequest struct {
	selection
	// Signal is an enum, which comes as its name or its number.
	Signal any `json:"signal"`
}

func (c *call) sendSignal(ctx context.Context, req signalRequest) (empty, error) {
	var name string
	switch req.Signal {
	case "SIGNAL_SIGKILL", 9.0:
		name = "SIGKILL"
	case "SIGNAL_SIGTERM", 15.0:
		name = "SIGTERM"
	default:
		return empty{}, failf(invalidArgument, "the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")
	}
	p, err := c.find(ctx, req.Process, false)
	if err != nil {
		return empty{}, err
	}
	return empty{}, c.API.Signal(ctx, c.Lease, p.ID, name)
}

type updateRequest struct {
	selection
	Pty *terminal `json:"pty"`
}

func (c *call) update(ctx context.Context, req updateRequest) (empty, error) {
	p, err := c.find(ctx, req.Process, false)
	if err != nil || req.Pty == nil {
		return empty{}, err
	}
	return empty{}, c.API.Resize(ctx, c.Lease, p.ID, req.Pty.Size)
}
