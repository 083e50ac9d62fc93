package gvisor

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/paddock-rl/paddock/guest/rootfs"
)

// Diff wakes a guest that sleeps. Extended attributes are lost, since runsc does not export them.
func (b *box) Diff(ctx context.Context, w io.Writer) error {
	if err := b.diff(ctx, w); err != nil {
		return fmt.Errorf("diff sandbox %s: %w", b.ID, err)
	}
	return nil
}

func (b *box) diff(ctx context.Context, w io.Writer) error {
	b.Still.Lock()
	defer b.Still.Unlock()
	if err := b.wake(); err != nil {
		return err
	}
	root := b.runtime.roots.path(b.record.Root)
	omit, err := rootfs.OwnPaths(root, targets(b.record.Mounts))
	if err != nil {
		return err
	}
	takeBack, err := b.lendMemory()
	if err != nil {
		return err
	}
	defer takeBack()

	roundedUp, err := b.findRoundedUp(ctx)
	if err != nil {
		return err
	}
	layer := newLayerWriter(w, root, omit, roundedUp)
	if err := b.exportUpper(ctx, layer.convert); err != nil {
		return err
	}
	return layer.finish(func(paths []string) ([]byte, error) { return b.ask(ctx, paths) })
}

// findRoundedUp names the files whose time gVisor's tar rounds up to the next second. Python would take the
// .pyc of such a file for stale, and compile it again in every sandbox. Only an export can list the files.
func (b *box) findRoundedUp(ctx context.Context) (map[string]bool, error) {
	var paths []string
	err := b.exportUpper(ctx, func(upper io.Reader) error {
		return eachEntry(upper, func(header *tar.Header, _ io.Reader) error {
			if header.Typeflag == tar.TypeReg {
				paths = append(paths, path.Clean("/"+header.Name))
			}
			return nil
		})
	})
	if err != nil || len(paths) == 0 {
		return nil, err
	}
	answers, err := b.ask(ctx, paths)
	found := map[string]bool{}
	for i, answer := range answers {
		found[paths[i]] = answer == lateInSecond
	}
	return found, err
}

// lendMemory raises the host's limit for an export, in which the sentry holds each file whole and may
// not yet have collected the one before. What it has not freed by the end stays lent.
func (b *box) lendMemory() (takeBack func(), err error) {
	group, limit, loan := b.record.Cgroup, hostMemory(b.record.Shape), 2*int64(b.record.Shape.DiskMB)<<20
	before, err := group.Memory()
	if err != nil {
		return nil, err
	}
	return func() {
		after, err := group.Memory()
		if err == nil {
			err = group.SetMemory(max(limit+min(max(after-before, 0), loan), after))
		}
		if err != nil && b.alive() == nil {
			b.log.Warn("cannot lower the memory limit after a diff", "error", err)
		}
	}, group.SetMemory(limit + loan)
}

// exportUpper streams the writable layer, as gVisor writes it, through consume.
func (b *box) exportUpper(ctx context.Context, consume func(io.Reader) error) error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	// Closing the pipe is what stops the sentry, which writes to it directly.
	defer context.AfterFunc(ctx, func() { _ = r.Close() })()
	// The tar cannot go to stdout, where runsc also chats.
	cmd := b.runsc(ctx, "tar", "rootfs-upper", "--file=/proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{w}
	ran := make(chan error, 1)
	go func() { ran <- errors.Join(b.run(ctx, cmd), w.Close()) }()
	err = consume(r)
	_ = r.Close()
	if runErr := <-ran; ctx.Err() != nil {
		return ctx.Err()
	} else if err == nil || runErr != nil && errors.Is(err, io.ErrUnexpectedEOF) {
		return runErr
	}
	return err
}

// Two of the answers of agent.Exists.
const missing, lateInSecond = '0', '2'

// ask gets the guest's answer on each of the paths. A second agent answers, which is run from the
// host's copy because the guest may have removed its own.
func (b *box) ask(ctx context.Context, paths []string) ([]byte, error) {
	agent, err := os.Open(filepath.Join(b.runtime.roots.agentLayer, agentPath))
	if err != nil {
		return nil, err
	}
	defer func() { _ = agent.Close() }()
	cmd := b.runsc(ctx, "exec", "--exec-fd=3", "--cwd=/")
	cmd.Args = append(cmd.Args, agentPath, "--exists")
	cmd.ExtraFiles = []*os.File{agent}
	cmd.Stdin = strings.NewReader(strings.Join(paths, "\x00") + "\x00")
	answers := &boundedBuffer{room: len(paths)}
	cmd.Stdout = answers
	// The guest could keep the pipes open for ever.
	cmd.WaitDelay = controlLimit
	if err := b.run(ctx, cmd); err != nil {
		return nil, fmt.Errorf("look at the changed files: %w", err)
	}
	if answers.room > 0 || len(bytes.Trim(answers.data, "012")) > 0 {
		return nil, errors.New("look at the changed files: the guest gave a malformed answer")
	}
	return answers.data, nil
}

type boundedBuffer struct {
	data []byte
	room int
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if len(p) > b.room {
		return 0, errors.New("the guest wrote more than it was asked for")
	}
	b.data, b.room = append(b.data, p...), b.room-len(p)
	return len(p), nil
}
