package spares

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
)

const (
	defaultReadyTimeout = time.Minute
	readyEvery          = 50 * time.Millisecond
	// quoteBytes is how much of a failed start's output its error quotes.
	quoteBytes = 2048
)

// startService runs the template's start command, and its readiness check until that passes.
func startService(ctx context.Context, b *instance.Instance) error {
	m := b.Manifest()
	if m.Start == "" && m.Ready == "" {
		return nil
	}
	agent, done, err := b.Use()
	if err != nil {
		return err
	}
	defer done()

	limit := defaultReadyTimeout
	if m.ReadyTimeoutSeconds > 0 {
		limit = time.Duration(m.ReadyTimeoutSeconds) * time.Second
	}
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	timer := time.AfterFunc(limit, func() { stop(fmt.Errorf("%w: it was not ready after %s", ErrTemplate, limit)) })
	defer timer.Stop()

	if m.Start != "" {
		start := b.Command("start", api.Program{Command: m.Start, MergeStderr: true})
		start.Service, start.MaxOutput = true, quoteBytes
		if _, err := agent.Start(waiting, start); err != nil {
			return blameTemplate(b.Explain(err))
		}
		followed := make(chan struct{})
		defer func() { stop(nil); <-followed }()
		go func() {
			defer close(followed)
			if err := followStart(waiting, agent, start.ID); err != nil {
				stop(err)
			}
		}()
	}
	if m.Ready == "" {
		return nil
	}
	return blameTemplate(awaitReady(waiting, b, agent))
}

// followStart returns an error if the start command fails. One that exits 0 has left a daemon.
func followStart(ctx context.Context, agent *guest.Client, id string) error {
	var tail []byte
	exit, err := agent.Output(ctx, id, api.Offsets{}, func(c guest.Chunk) error {
		tail = append(tail, c.Data...)
		tail = tail[max(0, len(tail)-quoteBytes):]
		return nil
	})
	if err == nil && exit.Code != 0 {
		return fmt.Errorf("%w: its start command exited %d: %q", ErrTemplate, exit.Code, tail)
	}
	return nil
}

func awaitReady(ctx context.Context, b *instance.Instance, agent *guest.Client) error {
	var last guest.Result
	for try := 0; ; try++ {
		check := b.Command("ready-"+strconv.Itoa(try), api.Program{Command: b.Manifest().Ready, MergeStderr: true})
		check.MaxOutput = quoteBytes
		result, err := agent.Run(ctx, check)
		if err == nil {
			last, err = result, agent.Forget(ctx, check.ID)
		}
		if err == nil && result.Exit.Code == 0 {
			return nil
		}
		if err != nil && ctx.Err() == nil {
			return b.Explain(err)
		}
		select {
		case <-time.After(readyEvery):
		case <-ctx.Done():
			if len(last.Stdout) == 0 {
				return context.Cause(ctx)
			}
			return fmt.Errorf("%w; the readiness check said %q", context.Cause(ctx), last.Stdout)
		}
	}
}

// blameTemplate charges a guest's failure to the template, whose commands are all that has run.
func blameTemplate(err error) error {
	if f, ok := errors.AsType[*instance.Failure](err); ok && f.Reason.Fault() == api.FaultGuest {
		return fmt.Errorf("%w: %s", ErrTemplate, f.Error())
	}
	return err
}
