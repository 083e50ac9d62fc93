package runcode

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

const (
	workDir = "/tmp/run_code"
	// The input is a file, as it may be larger than a command's request can be.
	stdinFile = "/tmp/run_code.stdin"
	// launch takes the limit on address space in KiB, or 0 for none, and then the command.
	//
	// As in SandboxFusion, the stack may take all of that limit. It is set to unlimited, since glibc gives
	// each thread a stack of any other limit's size. gVisor maps 128 MiB of such a stack at once, and no more.
	// That must not count. glibc would also reserve 64 MiB for each thread's arena.
	launch = `if [ "$1" != 0 ]; then
			[ -e /proc/sentry-meminfo ] && mapped=131072 || mapped=0
			ulimit -s unlimited && ulimit -v $(($1 + mapped)) || exit
		fi
		shift && MALLOC_ARENA_MAX=1 exec "$@" <` + stdinFile
)

// execution is a request that is ready to run.
type execution struct {
	request
	client *api.Client
	lease  api.LeaseRequest
	files  []byte
}

// run makes one attempt. What the program does, to its sandbox too, is a reply and not an error.
func (x execution) run(ctx context.Context, lease api.Lease) (reply, error) {
	if err := x.prepare(ctx, lease); err != nil {
		return reply{}, cmp.Or(x.checkVerdict(ctx, lease.ID), err)
	}
	result, err := x.execute(ctx, lease.ID)
	err = cmp.Or(x.checkVerdict(ctx, lease.ID), err)
	if e, ok := errors.AsType[*api.Error](err); ok && e.Fault == api.FaultGuest {
		return reply{Status: "Failed", Message: e.Message, RunResult: &outcome{Status: "Error", Stderr: e.Message}, Files: map[string][]byte{}}, nil
	}
	return result, err
}

// checkVerdict returns nil if the node's verdict on the lease is sound, and else an error with the fault that it names.
func (x execution) checkVerdict(ctx context.Context, id string) error {
	lease, err := x.client.Lease(ctx, id)
	switch {
	case err != nil:
		return api.Errorf(api.CodeUnavailable, "reading the verdict on the run: %v", err)
	case lease.Verdict() == api.VerdictSound:
		return nil
	case len(lease.Disturbed) > 0:
		return api.Errorf(api.CodeUnavailable, "the run was disturbed: %s", strings.Join(lease.Disturbed, ", "))
	default:
		return lease.Err()
	}
}

// prepare looks for the interpreter before the program can touch it, so that a wrong template never passes for wrong code.
func (x execution) prepare(ctx context.Context, lease api.Lease) error {
	interpreter := languages[x.Language].interpreter
	found, err := x.client.Exec(ctx, lease.ID, api.ExecRequest{Program: api.Program{Argv: []string{"sh", "-c", `command -v "$0"`, interpreter}}})
	if err != nil {
		return err
	}
	if !succeeded(found) {
		return api.Errorf(api.CodeUnsatisfiable, "the template %s has no %s, or no sh; name another with ?template=", lease.Template, interpreter)
	}
	return x.client.WriteArchive(ctx, lease.ID, "/", bytes.NewReader(x.files), api.WriteOptions{})
}

func (x execution) execute(ctx context.Context, lease string) (reply, error) {
	limit := strconv.FormatInt(int64(max(x.MemoryLimitMB, 0))<<10, 10)
	ran, err := x.client.Exec(ctx, lease, api.ExecRequest{
		Program:        api.Program{Argv: []string{"sh", "-c", launch, "sh", limit, languages[x.Language].interpreter, x.program()}, Cwd: workDir},
		TimeoutSeconds: &x.RunTimeout, MaxOutputBytes: new(api.MaxOutputBytes), Grading: true,
	})
	if err != nil {
		return reply{}, err
	}
	result := reply{Status: "Failed", RunResult: &outcome{
		Status: "Finished", ExecutionTime: float64(ran.DurationMS) / 1000, ReturnCode: ran.ExitCode, Stdout: ran.Stdout, Stderr: ran.Stderr,
	}}
	if succeeded(ran) {
		result.Status = "Success"
	}
	switch {
	case ran.TimedOut:
		result.RunResult.Status = "TimeLimitExceeded"
	case ran.OOMKilled:
		result.Message = "a process was killed at the memory limit of the pool's sandboxes"
	case ran.Truncated:
		result.Message = "the output was too long and lost its middle, or a child was still at work at the end"
	}
	result.Files, err = x.fetch(ctx, lease)
	return result, err
}

func succeeded(result api.ExecResult) bool { return result.ExitCode != nil && *result.ExitCode == 0 }

// fetch leaves out what the program did not write as a regular file, and what no longer fits the reply.
func (x execution) fetch(ctx context.Context, lease string) (map[string][]byte, error) {
	files, room := map[string][]byte{}, maxBytes
	for _, name := range x.FetchFiles {
		file, err := x.client.ReadFile(ctx, lease, locate(name))
		if code := api.CodeOf(err); code == api.CodeNotFound || code == api.CodeInvalid || code == api.CodeForbidden {
			continue
		} else if err != nil {
			return nil, err
		}
		content, err := io.ReadAll(io.LimitReader(file, int64(room)+1))
		_ = file.Close()
		if err != nil {
			return nil, api.Errorf(api.CodeUnavailable, "fetch %.200q: %v", name, err)
		}
		if len(content) <= room {
			files[name], room = content, room-len(content)
		}
	}
	return files, nil
}
