package gvisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
)

// Diff wakes a guest that sleeps.
func (b *gvisorSandbox) Diff(ctx context.Context, w io.Writer) error {
	if err := b.diff(ctx, w); err != nil {
		return fmt.Errorf("diff sandbox %s: %w", b.ID, err)
	}
	return nil
}

func (b *gvisorSandbox) diff(ctx context.Context, w io.Writer) error {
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
	layer := newLayerWriter(w, root, omit)
	if err := b.runtime.engine.export(ctx, b, layer); err != nil {
		return err
	}
	return layer.out.Close()
}

// throughPipe hands consume what produce has the sentry write.
func throughPipe(ctx context.Context, produce func(*os.File) error, consume func(io.Reader) error) error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	// Closing the pipe is what stops the sentry, which writes to it directly.
	defer context.AfterFunc(ctx, func() { _ = r.Close() })()
	produced := make(chan error, 1)
	go func() { produced <- errors.Join(produce(w), w.Close()) }()
	err = consume(r)
	_ = r.Close()
	if produceErr := <-produced; ctx.Err() != nil {
		return ctx.Err()
	} else if err == nil || produceErr != nil && errors.Is(err, io.ErrUnexpectedEOF) {
		return produceErr
	}
	return err
}
