package taskdriver

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"
	"unicode"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
	"github.com/paddock-rl/paddock/plugins/internal/schema"
)

const (
	// handleVersion 1 holds the task's id and nothing else. The node keeps the rest, and Nomad
	// would write the task's environment to its disk, tokens included, if the handle echoed it.
	handleVersion = 1
	// startTimeout covers fetching a large template. Nomad sets no deadline of its own.
	startTimeout = 15 * time.Minute
	// recoverTimeout is how long a failure to open the node may hold up recovery. A predecessor
	// may still have the state directory, and Nomad gives up on a task that cannot be recovered.
	recoverTimeout = 30 * time.Second
)

// StartTask fails with a gRPC error: Nomad takes any reply as a task that has started.
func (s *server) StartTask(ctx context.Context, req *nomadpb.StartRequest) (*nomadpb.StartReply, error) {
	spec, err := taskSpec(req.GetTask())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, text("invalid task config: "+err.Error()))
	}
	node, err := s.node.get()
	if err != nil {
		return nil, recoverable(err)
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	if _, err := node.Start(ctx, spec); err != nil {
		if errors.Is(err, driver.ErrRetry) || ctx.Err() != nil {
			return nil, recoverable(err)
		}
		return nil, failure(err)
	}
	return &nomadpb.StartReply{Handle: &nomadpb.Handle{
		Version: handleVersion,
		Task:    &nomadpb.Task{Id: spec.ID},
		State:   nomadpb.Handle_STATE_RUNNING,
	}}, nil
}

func taskSpec(task *nomadpb.Task) (driver.TaskSpec, error) {
	config, err := schema.Decode[driver.TaskConfig](task.GetMsgpackConfig())
	if err != nil {
		return driver.TaskSpec{}, err
	}
	resources := task.GetResources().GetAllocated()
	spec := driver.TaskSpec{
		ID:        task.GetId(),
		Name:      task.GetName(),
		AllocID:   task.GetAllocId(),
		AllocDir:  task.GetAllocDir(),
		JobID:     task.GetJobId(),
		Namespace: task.GetNamespace(),
		NodeName:  task.GetNodeName(),
		User:      task.GetUser(),
		Env:       task.GetEnv(),
		CPUMHz:    int(resources.GetCpu().GetMhz()),
		MemoryMB:  int(max(resources.GetMemory().GetMb(), resources.GetMemory().GetMaxMb())),
		Config:    config,
	}
	spec.Grant.Env = task.GetDeviceEnv()
	for _, d := range task.GetDevices() {
		spec.Grant.Devices = append(spec.Grant.Devices, driver.Device{Source: d.GetHostPath(), Target: d.GetTaskPath(), Permissions: d.GetPermissions()})
	}
	for _, m := range task.GetMounts() {
		mount := sandbox.Mount{Source: m.GetHostPath(), Target: m.GetTaskPath(), ReadOnly: m.GetReadOnly()}
		// Nomad does not say whose a mount is. A plugin that names no device files has none, and the
		// mounts of one that has any take the place of the job's volumes.
		if len(spec.Grant.Devices) > 0 {
			spec.Grant.Mounts = append(spec.Grant.Mounts, mount)
		} else {
			spec.Mounts = append(spec.Mounts, mount)
		}
	}
	return spec, config.Validate()
}

// RecoverTask may name a task that this very process started, if the agent was killed meanwhile.
func (s *server) RecoverTask(ctx context.Context, req *nomadpb.RecoverRequest) (*nomadpb.Empty, error) {
	handle := req.GetHandle()
	if handle.GetVersion() != handleVersion {
		return nil, status.Errorf(codes.FailedPrecondition,
			"the task's handle has version %d and this plugin reads version %d: drain a node before downgrading it",
			handle.GetVersion(), handleVersion)
	}
	_, err := s.node.await(ctx, func(error) bool { return s.node.failingFor() > recoverTimeout })
	if err != nil {
		return nil, failure(err)
	}
	_, err = s.task(handle.GetTask().GetId())
	return &nomadpb.Empty{}, err
}

// WaitTask blocks until the real end: Nomad takes an error for the task's exit.
func (s *server) WaitTask(ctx context.Context, req *nomadpb.TaskRequest) (*nomadpb.WaitReply, error) {
	task, err := s.task(req.GetId())
	if err != nil {
		return nil, err
	}
	exit, err := task.Wait(ctx)
	if err != nil {
		return nil, status.FromContextError(err).Err()
	}
	return &nomadpb.WaitReply{Exit: wireExit(exit), Error: text(exit.Message)}, nil
}

func (s *server) SignalTask(ctx context.Context, req *nomadpb.SignalRequest) (*nomadpb.Empty, error) {
	task, err := s.task(req.GetId())
	if err != nil {
		return nil, err
	}
	signal, err := api.ParseSignal(req.GetSignal())
	if err != nil {
		return nil, failure(err)
	}
	return &nomadpb.Empty{}, failure(task.Signal(ctx, syscall.Signal(signal)))
}

// StopTask succeeds for an unknown task or signal, since Nomad would only back off and ask again.
func (s *server) StopTask(ctx context.Context, req *nomadpb.StopRequest) (*nomadpb.Empty, error) {
	task, err := s.task(req.GetId())
	if status.Code(err) == codes.NotFound {
		return &nomadpb.Empty{}, nil
	} else if err != nil {
		return nil, err
	}
	signal := syscall.SIGTERM
	if name := req.GetSignal(); name != "" {
		if number, err := api.ParseSignal(name); err == nil {
			signal = syscall.Signal(number)
		} else {
			s.logger.Warn("bad kill_signal; sending SIGTERM", "task", req.GetId(), "error", err)
		}
	}
	return &nomadpb.Empty{}, failure(task.Stop(ctx, signal, req.GetGrace().AsDuration()))
}

func (s *server) DestroyTask(ctx context.Context, req *nomadpb.TaskRequest) (*nomadpb.Empty, error) {
	node, err := s.node.get()
	if err != nil {
		return nil, failure(err)
	}
	return &nomadpb.Empty{}, failure(node.Destroy(ctx, req.GetId()))
}

// task returns a gRPC error, with the code NotFound for an unknown id.
func (s *server) task(id string) (driver.Task, error) {
	node, err := s.node.get()
	if err != nil {
		return nil, failure(err)
	}
	task, ok := node.Task(id)
	if !ok {
		return nil, status.Errorf(codes.NotFound, "this node has no task %q", id)
	}
	return task, nil
}

func wireExit(exit driver.Exit) *nomadpb.Exit {
	return &nomadpb.Exit{Code: int32(exit.Code), Signal: int32(exit.Signal), OomKilled: exit.OOMKilled}
}

// failure gives err a code of no special meaning; nil stays nil. Nomad reads Unavailable and
// Canceled, which a wrapped error could bring along, as the plugin's death.
func failure(err error) error {
	if err == nil {
		return nil
	}
	return status.Error(codes.Unknown, text(err.Error()))
}

// recoverable marks an error of StartTask as one that the job's restart policy applies to.
func recoverable(err error) error {
	marked, detailErr := status.New(codes.FailedPrecondition, text(err.Error())).
		WithDetails(&nomadpb.RecoverableError{Recoverable: true})
	if detailErr != nil {
		return failure(fmt.Errorf("%w (%w)", err, detailErr))
	}
	return marked.Err()
}

// text makes s fit to send and to show. A message may quote a guest, protobuf refuses a string
// that is not UTF-8, and Nomad's CLI prints control characters as they are.
func text(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, s)
}
