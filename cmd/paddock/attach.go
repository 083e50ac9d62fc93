package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
)

const (
	inputChunkBytes = 64 << 10
	// inputChunks is how much of stdin is read ahead, and sent in one request.
	inputChunks = 64
)

// attached is a process in a sandbox whose streams are ours.
type attached struct {
	cmd            *cobra.Command
	client         *api.Client
	lease, process string
	terminal       bool
}

func startAttached(cmd *cobra.Command, client *api.Client, lease string, req api.ProcessRequest) (*attached, error) {
	req.ID, req.OpenStdin, req.Backpressure = rand.Text(), true, true
	a := &attached{cmd: cmd, client: client, lease: lease, process: req.ID, terminal: req.TTY != nil}
	_, err := client.StartProcess(cmd.Context(), lease, req)
	if errors.Is(err, context.Canceled) {
		a.kill()
	}
	return a, err
}

// follow returns an exitStatus once the process has ended. If it gives up before, it kills the process.
func (a *attached) follow(ctx context.Context) error {
	ctx, stop := context.WithCancelCause(ctx)
	var helpers sync.WaitGroup
	helpers.Go(func() { _ = keepLease(ctx, a.client, a.lease) }) // if the lease ends, the output says why
	helpers.Go(func() {
		if err := a.sendInput(ctx); err != nil {
			stop(fmt.Errorf("passing on stdin: %w", err))
		}
	})

	var exit api.ProcessExit
	err := interruptible(ctx, func() (err error) {
		exit, err = a.client.Output(ctx, a.lease, a.process, api.Offsets{}, a.printer())
		return err
	})
	stop(nil)
	helpers.Wait()
	if err != nil {
		a.kill()
		return err
	}
	if exit.Verdict() == api.VerdictPlatform {
		return disturbed(exit.Disturbed)
	}
	if exit.TimedOut {
		return errTimedOut
	}
	if exit.OOMKilled {
		a.cmd.PrintErrln("paddock: a process of the command was killed at the sandbox's memory limit")
	}
	return exitStatus(exit.ExitCode)
}

func (a *attached) kill() {
	cleanUp(a.cmd, "kill the command", func(ctx context.Context) error {
		err := a.client.KillProcess(ctx, a.lease, a.process)
		if api.CodeOf(err) != api.CodeUnavailable && api.CodeOf(err) != "" {
			return nil // it is gone, or its sandbox is
		}
		return err
	})
}

// printer returns a function that passes on output, and fails rather than leave a gap in it.
func (a *attached) printer() func(api.OutputEvent) error {
	written := map[string]int64{}
	return func(event api.OutputEvent) error {
		if lost := event.Offset - written[event.Stream]; lost > 0 && !a.terminal {
			return fmt.Errorf("%d bytes of the command's %s were lost", lost, event.Stream)
		}
		written[event.Stream] = event.Offset + int64(len(event.Data))
		w := os.Stdout
		if event.Stream == "stderr" {
			w = os.Stderr
		}
		_, err := w.Write(event.Data)
		return err
	}
}

// sendInput sends stdin in a request for each burst. One long request would not survive
// the restart of an allocator, even while there was nothing to send.
func (a *attached) sendInput(ctx context.Context) error {
	chunks := make(chan []byte, inputChunks)
	var readErr error // set before chunks is closed
	go func() {       // ends with stdin or with the program: a read cannot be interrupted
		defer close(chunks)
		for readErr == nil {
			chunk := make([]byte, inputChunkBytes)
			var n int
			if n, readErr = os.Stdin.Read(chunk); n > 0 {
				chunks <- chunk[:n]
			}
		}
	}()
	for {
		var burst []byte
		select {
		case <-ctx.Done():
			return nil
		case burst = <-chunks:
		}
		if burst == nil {
			if !errors.Is(readErr, io.EOF) && !errors.Is(readErr, syscall.EBADF) { // nohup leaves stdin unreadable
				return readErr
			}
			return inputError(a.client.Input(ctx, a.lease, a.process, nil, true))
		}
		for range len(chunks) {
			burst = append(burst, <-chunks...)
		}
		err := a.client.Input(ctx, a.lease, a.process, bytes.NewReader(burst), false)
		if err != nil && !a.terminal { // at a terminal, one sees what was lost and types it again
			return inputError(err)
		}
	}
}

// inputError passes over a refusal: the process has stopped reading, and its output will say how it ended.
func inputError(err error) error {
	if api.CodeOf(err) == api.CodeUnavailable {
		return err
	}
	return nil
}
