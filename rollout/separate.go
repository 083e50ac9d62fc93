package rollout

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// downloadTries is how often an artifact's download may break off in a sound sandbox before the steps are blamed.
// A file that shrinks while it is read does that.
const downloadTries = 3

// artifact is a part of the steps' work on its way to a separate verifier.
type artifact struct {
	// path is emptied in the verifier's sandbox, and the tar in file is then unpacked in dir.
	path, dir string
	// file has no name, so closing it frees its space.
	file *os.File
}

// collectArtifacts ends a stage that a separate verifier will grade. That needs a lease, and so waits until the
// episode has given up its own: a run whose episodes held every slot while they waited for another would deadlock.
// The verifier cannot affect the later stages, so they can be played first.
func (e *episode) collectArtifacts(ctx context.Context, s *stage) (played playedStage) {
	for _, wanted := range s.harbor.Artifacts {
		a, err := e.download(ctx, wanted)
		switch {
		case err == nil:
			played.artifacts = append(played.artifacts, a)
		case api.CodeOf(err) != api.CodeNotFound && api.CodeOf(err) != api.CodeInvalid: // the verifier judges what is missing
			played.verdict = blameSteps(fmt.Errorf("the artifact %s: %w", wanted.Path, err))
		}
		if !played.awaitsVerifier() {
			break
		}
	}
	played.verdict = e.confirm(ctx, played.verdict)
	return played
}

func (e *episode) download(ctx context.Context, wanted harbor.Artifact) (artifact, error) {
	file, err := os.CreateTemp("", "paddock-artifact-")
	if err != nil {
		return artifact{}, err
	}
	a := artifact{path: wanted.Path, file: file}
	err = os.Remove(file.Name())
	if err == nil {
		err = e.watchFor(ctx, transferLimit, func(ctx context.Context) (err error) {
			a.dir, err = e.copyArtifact(ctx, wanted, file)
			return err
		})
	}
	if err != nil {
		return artifact{}, errors.Join(err, file.Close())
	}
	return a, nil
}

func (e *episode) copyArtifact(ctx context.Context, wanted harbor.Artifact, file *os.File) (dir string, err error) {
	for range downloadTries {
		if err := file.Truncate(0); err != nil {
			return "", err
		}
		archive, openErr := e.client.ReadArchive(ctx, e.lease, e.task.resolve(wanted.Path))
		if openErr != nil {
			return "", openErr
		}
		dir, err = wanted.Copy(io.NewOffsetWriter(file, 0), archive)
		_ = archive.Close()
		if _, ours := errors.AsType[*os.PathError](err); ours || err == nil || ctx.Err() != nil {
			return dir, err
		}
		if errors.Is(err, harbor.ErrArtifactTooLarge) {
			break
		}
	}
	return "", &api.Error{Code: api.CodeConflict, Message: err.Error(), Fault: api.FaultGuest}
}

func dropArtifacts(stages []playedStage) {
	for _, played := range stages {
		for _, a := range played.artifacts {
			_ = a.file.Close() // it is only read by now
		}
	}
}

// gradeSeparately grades a stage's artifacts in a new lease of its verifier's environment.
func (r *run) gradeSeparately(ctx context.Context, e *episode, s *stage, artifacts []artifact) verdict {
	own := s.harbor.Separate
	template, err := r.template(ctx, e.task, own)
	if err != nil {
		return blameTask(err)
	}
	lease, err := r.acquire(ctx, e.job, template, api.LeaseRequest{Pool: e.task.leaseRequest().Pool, Env: own.Env})
	if err != nil {
		return blameTask(err)
	}
	defer r.release(ctx, lease.ID)
	verifier := sandbox{client: r.Client, lease: lease.ID}
	if err := verifier.setUpVerifier(ctx, s, template); err != nil {
		return verifier.confirmSetUp(ctx, fmt.Errorf("the verifier's sandbox: %w", err))
	}
	for _, a := range artifacts {
		if err := verifier.placeArtifact(ctx, own.WorkDir, a); err != nil {
			return verifier.confirm(ctx, blameSteps(fmt.Errorf("the artifact %s: %w", a.path, err)))
		}
	}
	return verifier.gradeStage(ctx, s, true)
}

func (s sandbox) setUpVerifier(ctx context.Context, stage *stage, template *harborTemplate) error {
	own, user := stage.harbor.Separate, stage.request.VerifyUser
	if own.WorkDir != "" {
		if err := s.writeDirs(ctx, own.WorkDir, user, 0o755); err != nil {
			return fmt.Errorf("making %s: %w", own.WorkDir, err)
		}
	}
	if _, err := s.startHarbor(ctx, own, template, own.WorkDir, stage.verifierEgress); err != nil {
		return err
	}
	return s.probe(ctx, own.WorkDir, user)
}

func (s sandbox) placeArtifact(ctx context.Context, cwd string, a artifact) error {
	info, err := a.file.Stat()
	if err != nil {
		return err
	}
	if err := s.remove(ctx, resolve(cwd, a.path)); err != nil {
		return err
	}
	return s.watchFor(ctx, transferLimit, func(ctx context.Context) error {
		archive := io.NewSectionReader(a.file, 0, info.Size())
		return s.client.WriteArchive(ctx, s.lease, resolve(cwd, a.dir), archive, api.WriteOptions{User: rootUser})
	})
}
