package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

// bare is the baseline: the runsc of the same gVisor on the files of the template "base", with no Paddock.
// It runs in the foreground, so that runsc reaps and removes each sandbox as soon as it has ended.
type bare struct {
	runsc, root, dir string
}

func newBare(ctx context.Context, dir string) (b *bare, err error) {
	b = &bare{dir: dir}
	if b.runsc, err = toolchain.FromEnv().Get(ctx, "runsc"); err != nil {
		return nil, err
	}
	b.root, err = toolchain.BaseRoot(ctx)
	return b, err
}

// bareSandbox is a running `runsc run` or `runsc restore`.
type bareSandbox struct {
	runsc, dir string
	argv       []string
	cmd        *exec.Cmd
	stdin      io.WriteCloser
	stderr     bytes.Buffer
	// took is the milliseconds from the start of runsc to the first byte of output.
	took float64
}

// runToOutput is the sampler of `runsc run`.
func (b *bare) runToOutput(ctx context.Context) (float64, error) {
	return b.toOutput(firstOutput...)(ctx)
}

// toOutput samples the time from `runsc run` to argv's first output.
func (b *bare) toOutput(argv ...string) sampler {
	return func(ctx context.Context) (float64, error) {
		s, err := b.start(ctx, argv...)
		if err != nil {
			return 0, err
		}
		return s.took, s.close()
	}
}

// startIdle returns a sandbox that lives until close.
func (b *bare) startIdle(ctx context.Context) (*bareSandbox, error) {
	return b.start(ctx, "sh", "-c", "echo ready; exec cat")
}

// start returns at argv's first output. argv must end by itself, or when its stdin does.
func (b *bare) start(ctx context.Context, argv ...string) (*bareSandbox, error) {
	return b.launch(ctx, argv, "")
}

// restore returns a copy of a sandbox from its checkpoint, once the copy has echoed a byte.
// The sandbox must have been running cat.
func (b *bare) restore(ctx context.Context, of *bareSandbox, checkpoint string) (*bareSandbox, error) {
	return b.launch(ctx, of.argv, checkpoint)
}

func (b *bare) spec(argv []string) specs.Spec {
	return specs.Spec{
		Version: specs.Version,
		Root:    &specs.Root{Path: b.root},
		Process: &specs.Process{Args: argv, Cwd: "/", Env: append([]string{"HOME=/root"}, toolchain.BaseEnv...)},
	}
}

// writeBundle returns a new directory in parent.
func writeBundle(parent string, spec specs.Spec) (string, error) {
	dir, err := os.MkdirTemp(parent, "bare-")
	if err != nil {
		return "", err
	}
	config, err := json.Marshal(spec)
	return dir, errors.Join(err, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
}

// prepare returns a sandbox that has only its bundle.
func (b *bare) prepare(argv []string) (*bareSandbox, error) {
	dir, err := writeBundle(b.dir, b.spec(argv))
	return &bareSandbox{runsc: b.runsc, dir: dir, argv: argv}, err
}

func (b *bare) launch(ctx context.Context, argv []string, checkpoint string) (*bareSandbox, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	s, err := b.prepare(argv)
	if err != nil {
		return nil, err
	}
	verb, input := []string{"run"}, ""
	if checkpoint != "" {
		verb, input = []string{"restore", "--image-path=" + checkpoint}, "\n"
	}
	s.cmd = s.command(append(verb, "--bundle="+s.dir, s.id())...)
	s.cmd.Stderr = &s.stderr
	if s.stdin, err = s.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := s.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if _, err := io.WriteString(s.stdin, input); err != nil {
		return nil, err
	}

	began := time.Now()
	if err := s.cmd.Start(); err != nil {
		return nil, err
	}
	defer killAfterPatience(s.cmd)()
	if _, err := stdout.Read(make([]byte, 1)); err != nil {
		return nil, errors.Join(fmt.Errorf("read the output of runsc %s: %w", verb[0], err), s.close())
	}
	s.took = millisecondsSince(began)
	return s, nil
}

func (s *bareSandbox) id() string { return filepath.Base(s.dir) }

// command has no context, and gets no Ctrl-C: a runsc that is left to finish cleans up after itself.
func (s *bareSandbox) command(args ...string) *exec.Cmd {
	// Paddock also pays for a cgroup. The baseline is spared that.
	flags := []string{"--root=" + s.dir, "--shared-root=" + filepath.Dir(s.dir), "--network=none", "--ignore-cgroups", "--host-settings=ignore", "--overlay2=root:dir=" + s.dir}
	cmd := exec.Command(s.runsc, append(flags, args...)...)
	cmd.Env = []string{}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd
}

// exec runs `runsc exec` to its end.
func (s *bareSandbox) exec(argv ...string) error {
	return s.run(append([]string{"exec", s.id()}, argv...)...)
}

// checkpoint writes the sandbox, which goes on, into the empty directory dir.
func (s *bareSandbox) checkpoint(dir string) error {
	return s.run("checkpoint", "--leave-running", "--compression=none", "--image-path="+dir, s.id())
}

func (s *bareSandbox) run(args ...string) error {
	var output bytes.Buffer
	cmd := s.command(args...)
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := cmd.Start(); err != nil {
		return err
	}
	defer killAfterPatience(cmd)()
	if err := cmd.Wait(); err != nil {
		return fmt.Errorf("runsc %s: %w: %q", args[0], err, output.String())
	}
	return nil
}

// delete is close by way of `runsc delete`.
func (s *bareSandbox) delete() error {
	err := s.run("delete", "--force", s.id())
	_ = s.close() // `runsc run` fails when its sandbox is killed
	return errors.Join(err, os.RemoveAll(s.dir))
}

func (s *bareSandbox) close() error {
	defer killAfterPatience(s.cmd)()
	_ = s.stdin.Close() // Wait says what matters
	if err := s.cmd.Wait(); err != nil {
		return fmt.Errorf("bare runsc: %w: %q", err, s.stderr.String())
	}
	return os.RemoveAll(s.dir)
}

// killAfterPatience ends a runsc that hangs, and with it its sandbox, unless spare is called first.
func killAfterPatience(cmd *exec.Cmd) (spare func() bool) {
	return time.AfterFunc(patience, func() { _ = cmd.Process.Kill() }).Stop
}
