package spares

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/guest"
)

const (
	defaultReadyTimeout = time.Minute
	readyEvery          = 50 * time.Millisecond
	// quoteBytes is how much of a failed start's output its error quotes.
	quoteBytes = 2048
	// profileScript sorts first, so that the scripts after it, such as conda's, add to the image's PATH.
	profileScript = "/etc/profile.d/00-paddock-path.sh"
	// emptyTarBytes is the two blocks of zeros that end a tar.
	emptyTarBytes = 1024
)

// prepareRoot adds what a template's config implies and its layers may lack: its working directory, as
// Docker does, and its PATH for login shells.
func prepareRoot(ctx context.Context, inst *instance.Instance) error {
	agent, done, err := inst.Use()
	if err != nil {
		return err
	}
	defer done()
	if dir := inst.File("", "").Dir; dir != "/" {
		err = agent.WriteArchive(ctx, guest.File{Path: dir}, bytes.NewReader(make([]byte, emptyTarBytes)))
	}
	path := instance.UsualPath
	for _, entry := range inst.Command("", api.Program{}).Env {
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
func (p *Pool) trust(ctx context.Context, inst *instance.Instance) error {
	if inst.Origin.Placeholders == "" {
		return nil
	}
	agent, done, err := inst.Use()
	if err != nil {
		return err
	}
	defer done()
	if err := agent.Trust(ctx, p.cfg.Root); err != nil {
		return fmt.Errorf("adding the cluster's root to the sandbox: %w", err)
	}
	return nil
}

// startService runs the template's start command, and its readiness check until that passes.
func startService(ctx context.Context, inst *instance.Instance) error {
	m := inst.Manifest()
	if m.Start == "" && m.Ready == "" {
		return nil
	}
	agent, done, err := inst.Use()
	if err != nil {
		return err
	}
	defer done()

	limit := defaultReadyTimeout
	if m.ReadyTimeoutSeconds > 0 {
		limit = time.Duration(m.ReadyTimeoutSeconds) * time.Second
	}
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	timer := time.AfterFunc(limit, func() { stop(fmt.Errorf("%w: it was not ready after %s", ErrTemplate, limit)) })
	defer timer.Stop()

	if m.Start != "" {
		start := inst.Command("start", api.Program{Command: m.Start, MergeStderr: true})
		start.Service, start.MaxOutput = true, quoteBytes
		if _, err := agent.Start(waiting, start); err != nil {
			return blameTemplate(inst.Explain(err))
		}
		followed := make(chan struct{})
		defer func() { stop(nil); <-followed }()
		go func() {
			defer close(followed)
			if err := followStart(waiting, agent, start.ID); err != nil {
				stop(err)
			}
		}()
	}
	if m.Ready == "" {
		return nil
	}
	return blameTemplate(awaitReady(waiting, inst, agent))
}

// followStart returns an error if the start command fails. One that exits 0 has left a daemon.
func followStart(ctx context.Context, agent *guest.Client, id string) error {
	var tail []byte
	exit, err := agent.Output(ctx, id, api.Offsets{}, func(c guest.Chunk) error {
		tail = append(tail, c.Data...)
		tail = tail[max(0, len(tail)-quoteBytes):]
		return nil
	})
	if err == nil && exit.Code != 0 {
		return fmt.Errorf("%w: its start command exited %d: %q", ErrTemplate, exit.Code, tail)
	}
	return nil
}

func awaitReady(ctx context.Context, inst *instance.Instance, agent *guest.Client) error {
	var last guest.Result
	for try := 0; ; try++ {
		check := inst.Command("ready-"+strconv.Itoa(try), api.Program{Command: inst.Manifest().Ready, MergeStderr: true})
		check.MaxOutput = quoteBytes
		result, err := agent.Run(ctx, check)
		if err == nil {
			last, err = result, agent.Forget(ctx, check.ID)
		}
		if err == nil && result.Exit.Code == 0 {
			return nil
		}
		if err != nil && ctx.Err() == nil {
			return inst.Explain(err)
		}
		if err := clock.Sleep(ctx, readyEvery); err != nil && len(last.Stdout) > 0 {
			return fmt.Errorf("%w; the readiness check said %q", err, last.Stdout)
		} else if err != nil {
			return err
		}
	}
}

// blameTemplate charges a guest's failure to the template, whose commands are all that has run.
func blameTemplate(err error) error {
	if f, ok := errors.AsType[*instance.Failure](err); ok && f.Reason.Fault() == api.FaultGuest {
		return fmt.Errorf("%w: %s", ErrTemplate, f.Error())
	}
	return err
}
