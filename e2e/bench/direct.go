package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

// direct is a sandbox on the files of the template "base" that a runtime made with no driver, and whose agent has answered.
type direct struct {
	sandbox.Sandbox
	id    string
	agent *guest.Client
}

// startDirect boots a sandbox, or restores one if snapshot is set. After an error the runtime must be purged.
func startDirect(ctx context.Context, runtime sandbox.Runtime, shape sandbox.Shape, snapshot string) (d direct, err error) {
	root, err := toolchain.BaseRoot(ctx)
	if err != nil {
		return d, err
	}
	d.id = strings.ToLower(rand.Text())
	spec := sandbox.Spec{ID: d.id, Shape: shape, Weight: 100, Layers: []string{root}}
	if snapshot == "" {
		d.Sandbox, err = runtime.Boot(ctx, spec)
	} else {
		d.Sandbox, err = runtime.Restore(ctx, spec, snapshot)
	}
	if err != nil {
		return d, err
	}
	stream, err := d.Channel()
	if err != nil {
		return d, err
	}
	d.agent, err = guest.Connect(ctx, stream)
	return d, err
}

func (d direct) end(ctx context.Context) error {
	_ = d.agent.Close() // nothing more will be said on it
	return d.Kill(ctx)
}

func (d direct) runToOutput(ctx context.Context) error {
	result, err := d.agent.Run(ctx, guest.Command{ID: rand.Text(), Argv: firstOutput, Env: toolchain.BaseEnv, MaxOutput: 1024})
	if err == nil && len(result.Stdout) == 0 {
		return fmt.Errorf("%q printed nothing, and this on stderr: %q", firstOutput, result.Stderr)
	}
	return err
}
