package spares

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
)

const (
	// profileScript sorts first, so that the scripts after it, such as conda's, add to the image's PATH.
	profileScript = "/etc/profile.d/00-paddock-path.sh"
	// emptyTarBytes is the two blocks of zeros that end a tar.
	emptyTarBytes = 1024
)

// furnish adds what a template's config implies and its layers may lack: its working directory, as
// Docker does, and its PATH for login shells.
func furnish(ctx context.Context, b *instance.Instance) error {
	agent, done, err := b.Use()
	if err != nil {
		return err
	}
	defer done()
	if dir := b.File("", "").Dir; dir != "/" {
		err = agent.WriteArchive(ctx, guest.File{Path: dir}, bytes.NewReader(make([]byte, emptyTarBytes)))
	}
	path := instance.UsualPath
	for _, entry := range b.Command("", api.Program{}).Env {
		if value, ok := strings.CutPrefix(entry, "PATH="); ok {
			path = value
		}
	}
	if path != instance.UsualPath && err == nil {
		script := "export PATH='" + strings.ReplaceAll(path, "'", `'\''`) + "'\n"
		err = agent.WriteFile(ctx, guest.File{Path: profileScript}, strings.NewReader(script))
	}
	// An image that has a file in the way still runs, and its commands say what is wrong.
	if _, refused := errors.AsType[*guest.Error](err); err != nil && !refused {
		return fmt.Errorf("preparing the sandbox: %w", err)
	}
	return nil
}

// trust makes a sandbox with secrets trust the cluster's root.
func (s *Pool) trust(ctx context.Context, b *instance.Instance) error {
	if b.Origin.Placeholders == "" {
		return nil
	}
	agent, done, err := b.Use()
	if err != nil {
		return err
	}
	defer done()
	if err := agent.Trust(ctx, s.cfg.Root); err != nil {
		return fmt.Errorf("adding the cluster's root to the sandbox: %w", err)
	}
	return nil
}
