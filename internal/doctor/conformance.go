package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
)

// Runtimes are those that a Suite can check.
var Runtimes = []string{"gvisor", "qemu"}

// Suite runs the checks that every runtime must pass, in sandboxes of its own. It touches no node's.
type Suite struct {
	// Runtimes names those to check.
	Runtimes []string
	// Only holds names of checks, or of groups such as "snapshots". Without any, all run.
	Only []string
	// GVisorPlatform is a node's setting of that name, or empty for the default.
	GVisorPlatform string
	// AllowEmulation lets microVMs run where KVM does not work.
	AllowEmulation bool
	// Dir gets the sandboxes' files for as long as they run.
	Dir string
	// Find returns the path of paddock-guest, paddock-sentry or paddock-init.
	Find func(name string) (string, error)
	// Found is told of each finding as it is made. It may be nil.
	Found func(Check)
}

type opener func(dir string) (conformance.Runtime, error)

// Validate returns an error that names an unknown runtime or check.
func (s Suite) Validate() error {
	if len(s.Runtimes) == 0 {
		return errors.New("name a runtime to check")
	}
	for _, name := range s.Runtimes {
		if !slices.Contains(Runtimes, name) {
			return fmt.Errorf("there is no runtime %q: choose from %s", name, strings.Join(Runtimes, ", "))
		}
	}
	if err := gvisor.CheckPlatform(cmp.Or(s.GVisorPlatform, gvisor.Platforms[0])); err != nil {
		return err
	}
	for _, only := range s.Only {
		if len(Suite{Only: []string{only}}.chosen()) == 0 {
			return fmt.Errorf("there is no check %q: choose from %s", only, strings.Join(conformance.Names(), ", "))
		}
	}
	return nil
}

func (s Suite) chosen() []string {
	return slices.DeleteFunc(conformance.Names(), func(name string) bool {
		group, _, _ := strings.Cut(name, "/")
		return len(s.Only) > 0 && !slices.Contains(s.Only, name) && !slices.Contains(s.Only, group)
	})
}

// Conform runs the suite, one check at a time. A runtime that cannot run is a failure, never left out.
func (h Host) Conform(ctx context.Context, s Suite) (report Report, err error) {
	if err := s.Validate(); err != nil {
		return Report{}, err
	}
	if root := h.root(); root.Status != OK {
		return Report{}, fmt.Errorf("%s: %s", root.Detail, root.Cure)
	}
	if _, err := h.Cache.FindBaseRoot(); err != nil {
		return Report{}, fmt.Errorf("the checks need the base root, so %s: %w", runSetup, err)
	}
	dir, err := filepath.Abs(s.Dir)
	if err == nil {
		dir, err = os.MkdirTemp(dir, "paddock-doctor-")
	}
	if err != nil {
		return Report{}, fmt.Errorf("make a directory for the checks: %w", err)
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()

	report.OK = true
	note := func(c Check) {
		if ctx.Err() != nil { // an interrupted check would blame the runtime
			return
		}
		report.Checks, report.OK = append(report.Checks, c), report.OK && c.Status != Missing && c.Status != Failed
		if s.Found != nil {
			s.Found(c)
		}
	}
	for _, runtime := range Runtimes {
		if !slices.Contains(s.Runtimes, runtime) {
			continue
		}
		prepare := h.prepareGVisor
		if runtime == "qemu" {
			prepare = h.prepareQEMU
		}
		open, finding := prepare(ctx, s, filepath.Join(dir, runtime))
		note(finding.named(runtime))
		if open == nil {
			continue
		}
		for _, name := range s.chosen() {
			if ctx.Err() != nil {
				break
			}
			began := time.Now()
			if err := conformance.Check(ctx, name, dir, open); err != nil {
				note(Check{Name: runtime + " " + name, Status: Failed, Detail: err.Error()})
			} else {
				note(ok(fmt.Sprintf("%.1f s", time.Since(began).Seconds())).named(runtime + " " + name))
			}
		}
	}
	return report, ctx.Err()
}

// tryOpen returns what a runtime says of itself.
func tryOpen(open opener, dir string) (string, error) {
	r, err := open(dir)
	if err != nil {
		return "", err
	}
	return "version " + r.Info().Version, r.Close()
}

func (h Host) prepareGVisor(_ context.Context, s Suite, dir string) (opener, Check) {
	config := gvisor.Config{Platform: s.GVisorPlatform}
	var err error
	if config.Agent, err = s.Find("paddock-guest"); err != nil {
		return nil, missing(err.Error(), "put paddock-guest beside paddock")
	}
	if h.Cache.Runsc != "" {
		config.Runsc, err = h.Cache.Find("runsc")
	} else {
		config.Sentry, err = s.Find("paddock-sentry")
	}
	if err != nil {
		return nil, missing(err.Error(), "put paddock-sentry beside paddock, or set PADDOCK_RUNSC to a gVisor release")
	}
	open := func(dir string) (conformance.Runtime, error) {
		config.Dir = dir
		return gvisor.New(config)
	}
	about, err := tryOpen(open, dir)
	if err != nil {
		return nil, missing(err.Error(), "run 'paddock doctor'")
	}
	return open, ok(about)
}

func (h Host) prepareQEMU(ctx context.Context, s Suite, dir string) (opener, Check) {
	program, programErr := h.Cache.FindQEMU()
	kernel, kernelErr := h.Cache.FindKernel()
	agent, agentErr := s.Find("paddock-guest")
	init, initErr := s.Find("paddock-init")
	if err := errors.Join(programErr, kernelErr); err != nil {
		return nil, missing(err.Error(), "set PADDOCK_QEMU and PADDOCK_KERNEL, or "+runSetup)
	}
	if err := errors.Join(agentErr, initErr); err != nil {
		return nil, missing(err.Error(), "put paddock-guest and paddock-init beside paddock")
	}
	// The checks share their layers' disks, since that of the base root takes seconds to make.
	config := qemu.Config{
		Root: program.Root, QEMU: program.Binary, Kernel: kernel, Init: init, Agent: agent, Dir: dir, Disks: filepath.Join(dir, "disks"),
	}
	finding, err := qemu.Probe(ctx, config, s.AllowEmulation)
	if err != nil {
		return nil, missing(err.Error(), "use a host with KVM; or give --allow-emulation, or --runtime gvisor")
	}
	config.Accelerator = finding.Accelerator
	open := func(dir string) (conformance.Runtime, error) {
		config := config
		config.Dir = dir
		return qemu.New(config)
	}
	about, err := tryOpen(open, dir)
	switch {
	case err != nil:
		return nil, missing(err.Error(), "run 'paddock doctor'")
	case finding.Accelerator != qemu.KVM:
		return open, warning(about+", under emulation: "+finding.NoKVM, "run this on a host with KVM; here it proves nothing about KVM")
	}
	return open, ok(about + ", with KVM")
}
