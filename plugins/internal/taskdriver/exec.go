package taskdriver

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
)

// maxCheckOutput bounds each stream of ExecTask, whose output Nomad shows in checks and events.
const maxCheckOutput = 64 << 10

var errNoCommand = status.Error(codes.InvalidArgument, "name a command to run")

type execStream = grpc.BidiStreamingServer[nomadpb.ExecInput, nomadpb.ExecOutput]

// ExecTask runs script checks and the scripts of templates.
func (s *server) ExecTask(ctx context.Context, req *nomadpb.ExecRequest) (*nomadpb.ExecReply, error) {
	if len(req.GetArgv()) == 0 {
		return nil, errNoCommand
	}
	task, err := s.task(req.GetId())
	if err != nil {
		return nil, err
	}
	if timeout := req.GetTimeout().AsDuration(); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	var stdout, stderr head
	exit, err := task.Exec(ctx, driver.Session{Argv: req.GetArgv(), Stdout: &stdout, Stderr: &stderr})
	if err != nil {
		return nil, failure(err)
	}
	return &nomadpb.ExecReply{Stdout: stdout, Stderr: stderr, Exit: wireExit(exit)}, nil
}

// head keeps the start of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), maxCheckOutput-len(*h))]...)
	return len(p), nil
}

// ExecTaskStreaming serves `nomad alloc exec`.
func (s *server) ExecTaskStreaming(stream execStream) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	setup := first.GetSetup()
	if len(setup.GetArgv()) == 0 {
		return errNoCommand
	}
	task, err := s.task(setup.GetId())
	if err != nil {
		return err
	}

	stdin, feed := io.Pipe()
	defer stdin.Close()
	sizes := make(chan guest.Size, 1)
	// Only our return unblocks its Recv, so this goroutine cannot be waited for.
	go receiveInput(stream, feed, sizes)

	var sending sync.Mutex
	exit, err := task.Exec(stream.Context(), driver.Session{
		Argv:   setup.GetArgv(),
		TTY:    setup.GetTty(),
		Stdin:  stdin,
		Stdout: output{stream: stream, sending: &sending},
		Stderr: output{stream: stream, sending: &sending, stderr: !setup.GetTty()},
		Resize: sizes,
	})
	if err != nil {
		return failure(err)
	}
	sending.Lock()
	defer sending.Unlock()
	return stream.Send(&nomadpb.ExecOutput{Exited: true, Exit: wireExit(exit)})
}

// receiveInput passes on stdin, and the newest size of the terminal, until the stream ends.
func receiveInput(stream execStream, stdin *io.PipeWriter, sizes chan guest.Size) {
	for {
		input, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			_ = stdin.Close()
			return
		} else if err != nil {
			stdin.CloseWithError(err)
			return
		}
		if size := input.GetSize(); size != nil {
			select {
			case <-sizes:
			default:
			}
			sizes <- guest.Size{Rows: dimension(size.GetRows()), Cols: dimension(size.GetColumns())}
		}
		if data := input.GetStdin().GetData(); len(data) > 0 {
			_, _ = stdin.Write(data) // fails only when nothing reads any more
		}
		if input.GetStdin().GetClose() {
			_ = stdin.Close()
		}
	}
}

func dimension(n int32) uint16 {
	return uint16(min(max(n, 0), math.MaxUint16))
}

// output is one of a session's two streams. They share a gRPC stream, which allows one sender at a time.
type output struct {
	stream  execStream
	sending *sync.Mutex
	stderr  bool
}

func (o output) Write(p []byte) (int, error) {
	chunk := &nomadpb.Chunk{Data: bytes.Clone(p)}
	message := &nomadpb.ExecOutput{Stdout: chunk}
	if o.stderr {
		message = &nomadpb.ExecOutput{Stderr: chunk}
	}
	o.sending.Lock()
	defer o.sending.Unlock()
	if err := o.stream.Send(message); err != nil {
		return 0, err
	}
	return len(p), nil
}
