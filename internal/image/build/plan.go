package build

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// stage is a base and the steps on it, with all variables expanded.
type stage struct {
	// manifest has its final settings once the stage is planned, and its final layers once it has run.
	manifest image.Manifest
	// parent is the earlier stage that it begins as, if any.
	parent *stage
	steps  []step
	// vars are those of ENV and of ARG together.
	vars variables
	// hasCmd says that the stage has a CMD of its own, which ENTRYPOINT then leaves alone.
	hasCmd bool
}

// program returns the settings that a command has at this point.
func (s *stage) program() api.Program {
	env := make(map[string]string, len(s.vars))
	for _, entry := range s.vars {
		name, value, _ := strings.Cut(entry, "=")
		env[name] = value
	}
	return api.Program{Env: env, Cwd: s.absolute("."), User: s.manifest.User, MergeStderr: true}
}

// planner works out the stages that a target needs.
type planner struct {
	job      *job
	file     *parsed
	args     map[string]string
	declared map[string]bool
	globals  variables
	words    *shell.Lex
	expander expander
	bases    map[string]*stage
	planned  map[int]*stage
	// order has each stage after those that it needs.
	order []*stage
}

// plan returns the stages to run. The target is the last.
func (j *job) plan(ctx context.Context, file *parsed, d Dockerfile) ([]*stage, error) {
	target := len(file.stages) - 1
	if d.Target != "" {
		target = file.find(d.Target)
		if target < 0 {
			return nil, refuse("the Dockerfile has no stage named %.80q", d.Target)
		}
	}
	p := &planner{
		job: j, file: file, args: d.Args, declared: map[string]bool{}, words: shell.NewLex(file.escape),
		globals: predefined(cmp.Or(file.stages[target].Name, "default")),
		bases:   map[string]*stage{}, planned: map[int]*stage{},
	}
	for _, c := range file.globals {
		var err error
		if p.globals, err = p.declare(c, p.globals); err != nil {
			return nil, atLine(firstLine(c.Location()), err)
		}
	}
	if _, err := p.stage(ctx, target); err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(d.Args)) {
		if !p.declared[name] && !isProxy(name) {
			j.log.line("Warning: no ARG takes the argument %.80q", name)
		}
	}
	return p.order, nil
}

// declare returns vars with those of an ARG added.
func (p *planner) declare(c *instructions.ArgCommand, vars variables) (_ variables, err error) {
	for _, arg := range c.Args {
		p.declared[arg.Key] = true
		value, ok := p.args[arg.Key]
		if !ok && arg.Value != nil {
			if value, err = p.expander.expand(p.words, *arg.Value, vars); err != nil {
				return nil, err
			}
		} else if !ok {
			value, ok = p.globals.get(arg.Key)
			if !ok {
				continue
			}
		}
		if vars, err = vars.with(arg.Key, value); err != nil {
			return nil, err
		}
	}
	return vars, nil
}

func (p *planner) stage(ctx context.Context, index int) (*stage, error) {
	if s, ok := p.planned[index]; ok {
		return s, nil
	}
	written := p.file.stages[index]
	line := firstLine(written.Location)
	base, err := p.from(ctx, index)
	if err != nil {
		return nil, atLine(line, err)
	}
	s := &stage{manifest: base.manifest, parent: base, vars: base.vars, steps: []step{{line: line, text: written.SourceCode}}}
	for _, command := range written.Commands {
		next := step{line: firstLine(command.Location()), text: fmt.Sprint(command)}
		if next.change, err = p.instruction(ctx, index, s, command); err != nil {
			return nil, atLine(next.line, err)
		}
		s.steps = append(s.steps, next)
	}
	p.planned[index], p.order = s, append(p.order, s)
	return s, nil
}

// from returns what a stage's FROM names.
func (p *planner) from(ctx context.Context, index int) (*stage, error) {
	written := p.file.stages[index]
	platform, err := p.expander.expand(p.words, written.Platform, p.globals)
	if err != nil {
		return nil, err
	}
	if arch, err := architecture(cmp.Or(platform, "linux")); err != nil {
		return nil, err
	} else if arch != "" && arch != runtime.GOARCH {
		return nil, refuse("--platform=%s is not supported: this cluster builds for linux/%s", platform, runtime.GOARCH)
	}
	name, err := p.expander.expand(p.words, written.BaseName, p.globals)
	if err != nil {
		return nil, err
	} else if name == "" {
		return nil, refuse("FROM %s names nothing: give its ARG a value, before the first FROM", summary(written.BaseName))
	}
	if earlier := p.file.find(name); earlier >= 0 && earlier < index {
		return p.stage(ctx, earlier)
	}
	return p.base(ctx, name)
}

// source returns what a COPY's --from names.
func (p *planner) source(ctx context.Context, index int, name string) (*stage, error) {
	earlier, err := strconv.Atoi(name)
	if err != nil {
		earlier = p.file.find(name)
		if earlier < 0 {
			return p.base(ctx, name)
		}
	}
	if earlier < 0 || earlier >= index {
		return nil, refuse("--from=%s is not an earlier stage", name)
	}
	return p.stage(ctx, earlier)
}

// base returns a template or an image as a stage with no steps. One name means one thing in a build.
func (p *planner) base(ctx context.Context, ref string) (*stage, error) {
	if s, ok := p.bases[ref]; ok {
		return s, nil
	}
	s := &stage{}
	if ref != "scratch" {
		var err error
		if s.manifest, err = p.job.host.Base(ctx, ref, p.job.log); err != nil {
			return nil, err
		}
	}
	if _, ok := variables(s.manifest.Env).get("PATH"); !ok {
		s.manifest.Env = append(slices.Clone(s.manifest.Env), "PATH="+defaultPath)
	}
	s.vars, p.bases[ref] = s.manifest.Env, s
	return s, nil
}
