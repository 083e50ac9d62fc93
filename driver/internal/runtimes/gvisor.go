package runtimes

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
)

// A directory of copies has the agent, and either paddock-sentry or runsc with its sidecars.
const (
	sentryCopy = "paddock-sentry"
	runscCopy  = "runsc"
	// platformFile holds the name of gVisor's platform, or nothing for the default.
	platformFile = "platform"
	// firstPrefix is that of the copies whose sandboxes have gvisor.FirstLayout. They have no platformFile.
	firstPrefix = "v1-"
)

func (c Config) agent() program { return program{"paddock-guest", c.Agent} }

// gvisorPrograms lists what the configured build is made of.
func (c Config) gvisorPrograms() ([]program, error) {
	if c.Runsc == "" {
		return []program{c.agent(), {sentryCopy, c.Sentry}}, nil
	}
	runsc := program{runscCopy, c.Runsc}
	path, err := runsc.find()
	if err != nil {
		return nil, err
	}
	sidecars, err := gvisor.Sidecars(path)
	programs := []program{c.agent(), runsc}
	for _, sidecar := range sidecars {
		programs = append(programs, program{filepath.Join(gvisor.SidecarDir, filepath.Base(sidecar)), sidecar})
	}
	return programs, err
}

func (c Config) gvisor() family {
	eachProgram := func(do func(program) error) error {
		programs, err := c.gvisorPrograms()
		for _, p := range programs {
			err = errors.Join(err, do(p))
		}
		return err
	}
	return family{
		name: GVisor, prefix: "v2-", earlierPrefixes: []string{firstPrefix},
		describe: func(w io.Writer) error {
			_, err := io.WriteString(w, c.Platform)
			return errors.Join(err, eachProgram(func(p program) error { return p.writeTo(w) }))
		},
		fill: func(dir string) error {
			err := os.WriteFile(filepath.Join(dir, platformFile), []byte(c.Platform), 0o644)
			return errors.Join(err, eachProgram(func(p program) error { return p.copyInto(dir) }))
		},
		open: func(_ context.Context, programs, state string) (Runtime, error) { return c.openGVisor(programs, state) },
		purge: func(ctx context.Context, state string) error {
			return gvisor.Purge(ctx, gvisor.Config{Dir: state, Cgroup: sharedCgroup})
		},
	}
}

// openGVisor goes by the copies alone, since the configuration may have changed since they were made.
func (c Config) openGVisor(programs, state string) (Runtime, error) {
	config := gvisor.Config{Agent: filepath.Join(programs, c.agent().name), Dir: state, Cgroup: sharedCgroup, Logger: c.Logger}
	if _, err := os.Stat(filepath.Join(programs, runscCopy)); errors.Is(err, fs.ErrNotExist) {
		config.Sentry = filepath.Join(programs, sentryCopy)
	} else {
		config.Runsc = filepath.Join(programs, runscCopy)
	}
	if strings.HasPrefix(filepath.Base(programs), firstPrefix) {
		config.Layout = gvisor.FirstLayout
		return gvisor.New(config)
	}
	platform, err := os.ReadFile(filepath.Join(programs, platformFile))
	if err != nil {
		return nil, err
	}
	config.Platform = string(platform)
	return gvisor.New(config)
}
