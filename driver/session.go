package driver

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
)

// streamBytes is how much of a stream the agent keeps for a reader that comes back.
const streamBytes = 4 << 20

func (s Session) runIn(ctx context.Context, inst *instance.Instance, program api.Program) (Exit, error) {
	agent, done, err := inst.Use()
	if err != nil {
		return Exit{}, err
	}
	defer done()
	exit, err := s.run(ctx, inst, agent, program)
	return exit, inst.Explain(err)
}

// run runs the session's argv with the rest of program. If the operator goes away, it is killed.
func (s Session) run(ctx context.Context, inst *instance.Instance, agent *guest.Client, program api.Program) (Exit, error) {
	if len(s.Argv) == 0 {
		return Exit{}, errors.New("no command was given")
	}
	program.Argv = s.Argv
	command := inst.Command("operator-"+rand.Text(), program)
	command.OpenStdin, command.Backpressure, command.MaxOutput = s.Stdin != nil, true, streamBytes
	if s.TTY {
		command.TTY = &guest.Size{Rows: 24, Cols: 80}
		command.Env = append([]string{"TERM=xterm"}, command.Env...)
		select {
		case size, ok := <-s.Resize:
			if ok {
				command.TTY = &size
			}
		default:
		}
	}
	if _, err := agent.Start(ctx, command); err != nil {
		return Exit{}, err
	}

	var resizing sync.WaitGroup
	defer resizing.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	resizing.Go(func() { s.followSize(ctx, agent, command.ID) })
	if s.Stdin != nil {
		// This ends with the caller's Stdin, which the caller closes once Exec has returned.
		go func() { _ = agent.Input(ctx, command.ID, s.Stdin, true) }() // a program need not read its input
	}
	exit, err := agent.Output(ctx, command.ID, api.Offsets{}, func(c guest.Chunk) (err error) {
		if c.Stderr {
			_, err = s.Stderr.Write(c.Data)
		} else {
			_, err = s.Stdout.Write(c.Data)
		}
		return err
	})
	_ = inst.WithWatchdog(func(ctx context.Context) error { // a failure ends the instance, and the program with it
		if err != nil {
			_ = agent.Kill(ctx, command.ID)
		}
		return agent.Forget(ctx, command.ID)
	})
	return exitOf(exit), err
}

func (s Session) followSize(ctx context.Context, agent *guest.Client, id string) {
	for {
		select {
		case <-ctx.Done():
			return
		case size, ok := <-s.Resize:
			if !ok {
				return
			}
			_ = agent.Resize(ctx, id, size) // it may have exited, or have no terminal
		}
	}
}

func exitOf(exit guest.Exit) Exit {
	return Exit{Code: exit.Code, Signal: exit.Signal, OOMKilled: exit.OOMKilled}
}
