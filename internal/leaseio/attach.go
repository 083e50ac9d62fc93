package leaseio

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"golang.org/x/term"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
)

const (
	inputChunkBytes = 64 << 10
	// inputChunks is how much of stdin is read ahead, and sent in one request.
	inputChunks = 64
)

// attached is a process in a sandbox that has this program's standard streams.
type attached struct {
	lease    Lease
	process  string
	terminal bool
}

// Run runs a process with this program's standard streams, keeps the lease alive meanwhile, and returns
// how the process ended. If it gives up before that, it kills the process.
func (l Lease) Run(ctx context.Context, req api.ProcessRequest) (api.ProcessExit, error) {
	a, err := l.start(ctx, req)
	if err != nil {
		return api.ProcessExit{}, err
	}
	return a.follow(ctx)
}

// RunInTerminal is Run, except that if stdin is a terminal the process gets one too, of the same size.
func (l Lease) RunInTerminal(ctx context.Context, program api.Program) (api.ProcessExit, error) {
	req, fd := api.ProcessRequest{Program: program}, int(os.Stdin.Fd())
	if !term.IsTerminal(fd) {
		return l.Run(ctx, req)
	}
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)
	req.TTY = new(TerminalSize(fd))
	req.Env = map[string]string{"TERM": cmp.Or(os.Getenv("TERM"), "xterm")}
	maps.Copy(req.Env, program.Env)
	a, err := l.start(ctx, req)
	if err != nil {
		return api.ProcessExit{}, err
	}
	cooked, err := term.MakeRaw(fd)
	if err != nil {
		a.kill(ctx)
		return api.ProcessExit{}, fmt.Errorf("setting up the terminal: %w", err)
	}
	defer func() { _ = term.Restore(fd, cooked) }()

	ctx, stop := context.WithCancel(ctx)
	var resizer sync.WaitGroup
	defer resizer.Wait()
	defer stop()
	resizer.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-resized:
				_ = l.Client.Resize(ctx, l.ID, a.process, TerminalSize(fd)) // a wrong size is no reason to end the shell
			}
		}
	})
	return a.follow(ctx)
}

// TerminalSize returns the size of the terminal at fd, or 80 by 24 if it has none.
func TerminalSize(fd int) api.TerminalSize {
	cols, rows, _ := term.GetSize(fd)
	return api.TerminalSize{Rows: uint16(cmp.Or(rows, 24)), Cols: uint16(cmp.Or(cols, 80))}
}

func (l Lease) start(ctx context.Context, req api.ProcessRequest) (*attached, error) {
	req.ID = rand.Text()
	req.OpenStdin, req.Backpressure = true, true
	a := &attached{lease: l, process: req.ID, terminal: req.TTY != nil}
	_, err := l.Client.StartProcess(ctx, l.ID, req)
	if errors.Is(err, context.Canceled) {
		a.kill(ctx)
	}
	return a, err
}

func (a *attached) follow(ctx context.Context) (api.ProcessExit, error) {
	ctx, stop := context.WithCancelCause(ctx)
	var helpers sync.WaitGroup
	helpers.Go(func() { _ = a.lease.keepAlive(ctx) }) // if the lease ends, the output says why
	helpers.Go(func() {
		if err := a.sendInput(ctx); err != nil {
			stop(fmt.Errorf("passing on stdin: %w", err))
		}
	})
	exit, err := console.Interruptible(ctx, func() (api.ProcessExit, error) {
		return a.lease.Client.Output(ctx, a.lease.ID, a.process, api.Offsets{}, a.printer())
	})
	stop(nil)
	helpers.Wait()
	if err != nil {
		a.kill(ctx)
	}
	return exit, err
}

func (a *attached) kill(ctx context.Context) {
	console.CleanUp(ctx, "kill the command", func(ctx context.Context) error {
		err := a.lease.Client.KillProcess(ctx, a.lease.ID, a.process)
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
			n, err := os.Stdin.Read(chunk)
			readErr = err
			if n > 0 {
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
			return inputError(a.lease.Client.Input(ctx, a.lease.ID, a.process, nil, true))
		}
		for range len(chunks) {
			burst = append(burst, <-chunks...)
		}
		err := a.lease.Client.Input(ctx, a.lease.ID, a.process, bytes.NewReader(burst), false)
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
