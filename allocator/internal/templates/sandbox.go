package templates

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/image/build"
)

const (
	// BuildLabel is on the leases that builds hold. Its value is the template's name.
	BuildLabel = "paddock.build"
	// nodeURL stands for whichever node has the lease.
	nodeURL        = "http://node"
	releaseTimeout = 10 * time.Second
)

// retryable is a fault of the platform's in a build's sandbox. What the step made must not be kept, and another try may work.
type retryable struct{ error }

func (e retryable) Unwrap() error { return e.error }

// sandbox is a lease as a build.Sandbox. It renews a short TTL, so that it does not outlive this allocator by much.
type sandbox struct {
	id, pool string
	client   *api.Client
	stop     context.CancelFunc
	renewing sync.WaitGroup
}

func (h *host) lease(ctx context.Context, digest string) (*sandbox, error) {
	if err := h.checkBuildPool(ctx); err != nil {
		return nil, err
	}
	request := api.LeaseRequest{
		Pool: h.config.BuildPool, Template: h.name, Labels: map[string]string{BuildLabel: h.name},
		TTLSeconds: api.Seconds(h.config.LeaseTTL), WaitSeconds: api.Seconds(time.Second),
	}
	lease, err := h.sandboxes.Lease(ctx, h.tenant, digest, request)
	if code := api.CodeOf(err); code == api.CodeNoCapacity || code == api.CodeTemplateBuilding {
		h.output.printf("Waiting for a slot in the pool %s", request.Pool)
		request.WaitSeconds = api.Seconds(api.MaxWait)
		lease, err = h.sandboxes.Lease(ctx, h.tenant, digest, request)
	}
	if err != nil {
		return nil, err
	}
	client, err := api.NewClient(api.Config{Addr: nodeURL, HTTPClient: &http.Client{Transport: h.sandboxes.Transport(h.tenant, lease.ID)}})
	if err != nil {
		return nil, err
	}
	alive, stop := context.WithCancel(ctx)
	s := &sandbox{id: lease.ID, pool: request.Pool, client: client, stop: stop}
	s.renewing.Go(func() {
		for clock.Sleep(alive, h.config.LeaseTTL/4) == nil {
			_, _ = client.Renew(alive, s.id, api.RenewRequest{}) // If the lease is gone, the step's own calls say why.
		}
	})
	return s, nil
}

// Run runs a program as a background process, since that streams all of its output.
func (s *sandbox) Run(ctx context.Context, p api.Program, output io.Writer) (exitCode int, err error) {
	process, err := s.client.StartProcess(ctx, s.id, api.ProcessRequest{Program: p, Backpressure: true})
	if err != nil {
		return 0, s.blame(ctx, err)
	}
	var last tail
	exit, err := s.client.Output(ctx, s.id, process.ID, api.Offsets{}, func(event api.OutputEvent) error {
		last.add(event.Data)
		_, err := output.Write(event.Data)
		return err
	})
	if err != nil {
		return 0, s.blame(ctx, err)
	}
	if exit.OOMKilled {
		_, _ = fmt.Fprintf(output, "\nThe command ran out of memory; the slots of the pool %s need more\n", s.pool)
	}
	if err = s.undisturbed(ctx); err == nil && exit.ExitCode != 0 && !exit.OOMKilled && s.ranOutOfDisk(ctx, last) {
		err = &build.Error{Message: fmt.Sprintf("the sandbox's disk is full; the pool %s needs a larger disk_mb", s.pool)}
	}
	return exit.ExitCode, err
}

func (s *sandbox) WriteArchive(ctx context.Context, path string, tar io.Reader) error {
	return s.blame(ctx, s.client.WriteArchive(ctx, s.id, path, tar, api.WriteOptions{}))
}

func (s *sandbox) ReadArchive(ctx context.Context, path string) (io.ReadCloser, error) {
	tar, err := s.client.ReadArchive(ctx, s.id, path)
	if err != nil {
		return nil, s.blame(ctx, err)
	}
	return download{tar, ctx, s}, nil
}

func (s *sandbox) Diff(ctx context.Context) (io.ReadCloser, error) {
	tar, err := s.client.Diff(ctx, s.id)
	if err != nil {
		return nil, s.blame(ctx, err)
	}
	return download{tar, ctx, s}, nil
}

// download is a tar from a sandbox. It ends cleanly only if the sandbox was not disturbed up to then.
type download struct {
	io.ReadCloser
	ctx  context.Context
	from *sandbox
}

func (d download) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	if !errors.Is(err, io.EOF) {
		return n, d.from.blame(d.ctx, err)
	}
	if err := d.from.undisturbed(d.ctx); err != nil {
		return n, err
	}
	return n, io.EOF
}

// Close releases the lease, also when ctx is done.
func (s *sandbox) Close(ctx context.Context) error {
	s.stop()
	s.renewing.Wait()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
	defer cancel()
	return s.client.Release(ctx, s.id)
}

// undisturbed returns nil if what the sandbox has made so far may be kept.
func (s *sandbox) undisturbed(ctx context.Context) error {
	lease, err := s.client.Lease(ctx, s.id)
	switch {
	case err != nil && ctx.Err() != nil:
		return err
	case err != nil:
		return lost(err)
	case lease.Verdict() == api.VerdictGuest:
		return broken(lease.Err())
	case lease.Verdict() == api.VerdictSound && lease.State == api.StateRunning:
		return nil
	case len(lease.Disturbed) > 0:
		return retryable{api.Errorf(api.CodeUnavailable, "the step was disturbed on its node (%s)", strings.Join(lease.Disturbed, ", "))}
	default:
		return lost(lease.Err())
	}
}

// blame turns the error of a call on the lease into one of the build. The lease's verdict comes first.
func (s *sandbox) blame(ctx context.Context, err error) error {
	if err == nil || ctx.Err() != nil {
		return err
	}
	if err := s.undisturbed(ctx); err != nil {
		return err
	}
	refusal, refused := errors.AsType[*api.Error](err)
	switch {
	case !refused, refusal.Fault == api.FaultPlatform:
		return lost(err)
	case isDiskFull(refusal):
		return api.Errorf(api.CodeTemplateFailed, "the sandbox's disk is full (%v); the pool %s needs a larger disk_mb", err, s.pool)
	case refusal.Fault == api.FaultGuest:
		return broken(err)
	default:
		return err
	}
}

func lost(err error) error {
	return retryable{api.Errorf(api.CodeUnavailable, "the build's sandbox was lost: %v", err)}
}

func broken(err error) error {
	return api.Errorf(api.CodeTemplateFailed, "the step broke its sandbox: %v", err)
}

const (
	tailBytes  = 4 << 10
	probePath  = "/.paddock-probe"
	probeBytes = 64 << 10
)

// tail is the end of a command's output.
type tail []byte

func (t *tail) add(data []byte) {
	*t = append(*t, data...)
	*t = (*t)[max(0, len(*t)-tailBytes):]
}

// ranOutOfDisk tells whether a command failed for want of space. One that cleans up after itself shows that
// only in its last output, and a silent one only by a full disk. The probe leaves a file, so no layer may be made afterwards.
func (s *sandbox) ranOutOfDisk(ctx context.Context, last tail) bool {
	if bytes.Contains(bytes.ToLower(last), []byte("no space left on device")) {
		return true
	}
	err := s.client.WriteFile(ctx, s.id, probePath, bytes.NewReader(make([]byte, probeBytes)), api.WriteOptions{})
	refusal, refused := errors.AsType[*api.Error](err)
	return refused && isDiskFull(refusal)
}

func isDiskFull(e *api.Error) bool { return e.Code == api.CodeTooLarge && e.Fault == api.FaultGuest }
