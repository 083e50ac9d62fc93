package rollout

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
)

const (
	// idleCommand does nothing, and needs only the shell.
	idleCommand = ":"
	// rootUser needs no /etc/passwd.
	rootUser = "0:0"
	// cannotRun is the shell's exit code for a command that cannot be started, and notFound for one that is missing.
	cannotRun, notFound = 126, 127
)

// sandbox is a lease, with the calls that set it up and that judge it.
type sandbox struct {
	client *api.Client
	lease  string
}

// probe starts a command as a user that the task names. One that cannot start merely exits
// 126 or 127, so a misspelled user would otherwise score 0 in every episode.
func (s sandbox) probe(ctx context.Context, cwd, user string) error {
	if user == "" {
		return nil
	}
	result, err := s.client.Exec(ctx, s.lease, api.ExecRequest{Program: api.Program{Command: idleCommand, Cwd: cwd, User: user}})
	if err == nil && result.ExitCode != nil && (*result.ExitCode == cannotRun || *result.ExitCode == notFound) {
		return api.Errorf(api.CodeInvalid, "no command can start as %q: %s", user, strings.TrimSpace(result.Stderr))
	}
	return err
}

// setEgress is the node's work alone, so the guest cannot be why it hangs.
func (s sandbox) setEgress(ctx context.Context, egress api.Egress) error {
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	if _, err := s.client.SetEgress(ctx, s.lease, egress); err != nil {
		return fmt.Errorf("setting the network: %w", err)
	}
	return nil
}

func (s sandbox) write(ctx context.Context, path, content, user string) error {
	err := s.watch(ctx, func(ctx context.Context) error {
		return s.client.WriteFile(ctx, s.lease, path, strings.NewReader(content), api.WriteOptions{User: user})
	})
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return nil
}

func (s sandbox) remove(ctx context.Context, path string) error {
	if err := s.watch(ctx, func(ctx context.Context) error { return s.client.RemoveFile(ctx, s.lease, path) }); err != nil {
		return fmt.Errorf("removing %s: %w", path, err)
	}
	return nil
}

// writeDirs makes parent if it is missing, and in it the named directories, as user.
func (s sandbox) writeDirs(ctx context.Context, parent, user string, mode int64, names ...string) error {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, name := range names {
		_ = w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: mode, ModTime: time.Now()}) // into memory
	}
	_ = w.Close()
	return s.watch(ctx, func(ctx context.Context) error {
		return s.client.WriteArchive(ctx, s.lease, parent, bytes.NewReader(archive.Bytes()), api.WriteOptions{User: user})
	})
}

func (s sandbox) readLease(ctx context.Context) (api.Lease, error) {
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	return s.client.Lease(ctx, s.lease)
}
