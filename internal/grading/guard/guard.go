// Package guard makes a verifier run on the template's own tools, whatever an episode did to them as root.
//
// The runtime lists the paths that the episode changed. A planner gives each directory its roles, such as "on PATH"
// or "pytest reads its configuration here", and a few rules for each family of files decide from those roles which
// changes are the verifier's concern. There the baseline's version is put back: the template's, or that of the task's
// files. Everything else is the episode's work, and stays.
//
// The template is read on the host, and files move only through the agent, so no program of the sandbox runs.
package guard

import (
	"archive/tar"
	"bufio"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Sandbox is what the guard needs of a sandbox.
type Sandbox struct {
	Agent *guest.Client
	// Layers are the template's, lowest first.
	Layers  []string
	Changes func(context.Context) ([]sandbox.Change, error)
}

func openerOf(agent *guest.Client) opener {
	return func(ctx context.Context, name string, limit int64) (io.ReadCloser, error) {
		body, _, err := agent.ReadFile(ctx, guest.File{Path: name}, limit)
		return body, err
	}
}

// Guard watches over one run of a verifier. It is not safe for concurrent use.
type Guard struct {
	sandbox Sandbox
	// planner knows the sandbox as the episode left it, and applied is what it decided.
	planner *planner
	applied *plan

	// These are set by Arm.
	view     *guest.Client
	armed    changeSet
	judging  []judgingFile
	watched  []string
	tampered set
}

// Apply puts back the verifier's files in an episode's sandbox, before the hidden tests are placed.
// An episode that changed more than the node will look at or put back gets a *guest.Error.
func (b *Baseline) Apply(ctx context.Context, sb Sandbox, task Task, changes []sandbox.Change) (*Guard, error) {
	p, err := newPlanner(ctx, newVerifier(b, sb.Layers, task), changes, openerOf(sb.Agent))
	if err != nil {
		return nil, err
	}
	decided, err := p.plan(ctx, func(string) bool { return true })
	if err != nil {
		return nil, err
	}
	found, err := listDevices(ctx, sb.Agent)
	if err != nil {
		return nil, err
	}
	for _, s := range b.devices.repairs(found) {
		decided.steps = append(decided.steps, s)
		decided.setAside.add(s.path)
	}
	if err := decided.carryOut(ctx, sb.Agent); err != nil {
		return nil, fmt.Errorf("put the verifier's files back: %w", err)
	}
	return &Guard{sandbox: sb, planner: p, applied: decided, tampered: set{}}, nil
}

// SetAside returns the sorted paths at which the verifier is not shown the episode's changes.
func (g *Guard) SetAside() []string { return g.applied.setAside.sorted() }

// RenewTestDirs gives the private view's TestDirs the baseline's contents, before the hidden tests are placed.
// They began as copies of directories that a daemon could write after Apply, and no listing of changes shows them.
func (g *Guard) RenewTestDirs(ctx context.Context, view *guest.Client) error {
	var renewal plan
	for _, dir := range TestDirs(g.planner.task) {
		renewal.steps = append(renewal.steps, g.planner.renewal(g.planner.base.resolve(dir))...)
	}
	if err := g.planner.failure(ctx); err != nil {
		return err
	}
	return renewal.carryOut(ctx, view)
}

// carryOut gives each path a new inode, so that a descriptor which the episode holds reaches nothing.
func (p *plan) carryOut(ctx context.Context, agent *guest.Client) error {
	var removed, restored, substituted []*step
	for _, s := range p.steps {
		switch {
		case s.substitute != nil:
			substituted = append(substituted, s)
		case s.was == nil:
			removed = append(removed, s)
		case s.now.isDir() || s.was.isDir() && s.now != nil:
			// Unpacking replaces a file or a link, but not a directory, nor a link by a directory.
			removed, restored = append(removed, s), append(restored, s)
		default:
			restored = append(restored, s)
		}
	}
	err := each(ctx, removed, func(ctx context.Context, s *step) error { return agent.Remove(ctx, guest.File{Path: s.path}) })
	if err != nil {
		return err
	}
	if err := restore(ctx, agent, restored); err != nil {
		return err
	}
	return each(ctx, substituted, func(ctx context.Context, s *step) error {
		return agent.WriteFile(ctx, guest.File{Path: s.path}, strings.NewReader(*s.substitute))
	})
}

// restore sends the baseline's versions as one archive.
func restore(ctx context.Context, agent *guest.Client, steps []*step) error {
	if len(steps) == 0 {
		return nil
	}
	r, w := io.Pipe()
	packed := make(chan struct{})
	go func() {
		defer close(packed)
		w.CloseWithError(pack(w, steps))
	}()
	err := agent.WriteArchive(ctx, guest.File{Path: "/"}, r)
	_ = r.Close()
	<-packed
	return err
}

func pack(w io.Writer, steps []*step) error {
	buffered := bufio.NewWriterSize(w, 64<<10)
	archive := tar.NewWriter(buffered)
	for _, s := range steps {
		if err := archive.WriteHeader(s.was.header(s.path)); err != nil {
			return err
		}
		if !s.was.isRegular() {
			continue
		}
		content, err := s.was.open()
		if err != nil {
			return err
		}
		_, err = io.Copy(archive, content)
		_ = content.Close()
		if err != nil {
			return err
		}
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}
