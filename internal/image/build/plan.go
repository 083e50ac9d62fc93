package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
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

// instruction applies command to the settings of s, which is stage number index. It returns the change to the files, if any.
func (p *planner) instruction(ctx context.Context, index int, s *stage, command instructions.Command) (_ change, err error) {
	if c, ok := command.(*instructions.ArgCommand); ok {
		s.vars, err = p.declare(c, s.vars)
		return nil, err
	}
	if err := p.expand(command, s.vars); err != nil {
		return nil, err
	}
	m := &s.manifest
	switch c := command.(type) {
	case *instructions.RunCommand:
		return p.run(s, c)
	case *instructions.CopyCommand:
		step, err := s.copyStep(c.SourcesAndDest, c.Chown, c.Chmod)
		if err == nil && c.From != "" {
			step.from, err = p.source(ctx, index, c.From)
		}
		return step, err
	case *instructions.AddCommand:
		step, err := s.copyStep(c.SourcesAndDest, c.Chown, c.Chmod)
		step.Unpack = c.Unpack == nil || *c.Unpack
		return step, err
	case *instructions.WorkdirCommand:
		m.WorkDir = s.absolute(c.Path)
		if m.WorkDir != "/" {
			return workdirStep{Dir: m.WorkDir, User: m.User}, nil
		}
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			if s.vars, err = s.vars.with(pair.Key, pair.Value); err != nil {
				return nil, err
			}
			if m.Env, err = variables(m.Env).with(pair.Key, pair.Value); err != nil {
				return nil, err
			}
		}
	case *instructions.UserCommand:
		m.User = c.User
	case *instructions.ShellCommand:
		m.Shell = c.Shell
	case *instructions.CmdCommand:
		m.Cmd, s.hasCmd = s.argv(c.ShellDependantCmdLine), true
	case *instructions.EntrypointCommand:
		m.Entrypoint = s.argv(c.ShellDependantCmdLine)
		if !s.hasCmd {
			m.Cmd = nil
		}
	default:
		return metadataStep(strings.ToUpper(command.Name())), nil
	}
	return nil, nil
}

// expand replaces the variables in the parts of an instruction that no shell will see.
func (p *planner) expand(command instructions.Command, vars variables) (err error) {
	if c, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		err = c.Expand(func(word string) (string, error) { return p.expander.expand(p.words, word, vars) })
	}
	if c, ok := command.(instructions.SupportsSingleWordExpansionRaw); ok && err == nil {
		heredocs := shell.NewLex('\\')
		heredocs.SkipProcessQuotes = true
		err = c.ExpandRaw(func(text string) (string, error) { return p.expander.expand(heredocs, text, vars) })
	}
	if _, explained := errors.AsType[*Error](err); err != nil && !explained {
		return refuse("%s", summary(err.Error()))
	}
	return err
}

func (p *planner) run(s *stage, c *instructions.RunCommand) (change, error) {
	if err := checkMounts(c); err != nil {
		return nil, err
	}
	line := c.ShellDependantCmdLine
	text := strings.Join(line.CmdLine, " ")
	run := runStep{Program: s.program(), proxies: map[string]string{}}
	if len(line.Files) > 0 {
		text = inline(text, line.Files)
		line.CmdLine = []string{text}
		if strings.HasPrefix(text, "#!") {
			run.Script, line.CmdLine = text, []string{scriptPath}
		}
	}
	run.Program.Argv, run.text = s.argv(line), text
	for name, value := range p.args {
		if isProxy(name) {
			run.proxies[name] = value
		}
	}
	for _, mount := range instructions.GetMounts(c) {
		cache := cacheDir{Path: s.absolute(mount.Target), Mode: 0o755}
		if mount.Mode != nil {
			cache.Mode = int64(*mount.Mode & 0o7777)
		}
		if mount.UID != nil {
			cache.Owner.UID = int(*mount.UID)
		}
		if mount.GID != nil {
			cache.Owner.GID = int(*mount.GID)
		}
		run.Caches = append(run.Caches, cache)
	}
	return run, nil
}

// inline returns the script of a RUN with heredocs. One that stands alone is the script; else the shell reads them.
func inline(line string, heredocs []instructions.ShellInlineFile) string {
	if parser.MustParseHeredoc(line) != nil {
		if heredocs[0].Chomp {
			return parser.ChompHeredocContent(heredocs[0].Data)
		}
		return heredocs[0].Data
	}
	lines := []string{line}
	for _, heredoc := range heredocs {
		lines = append(lines, heredoc.Data+heredoc.Name)
	}
	return strings.Join(lines, "\n")
}

func (s *stage) copyStep(c instructions.SourcesAndDest, chown, chmod string) (copyStep, error) {
	step := copyStep{
		patterns: c.SourcePaths, Heredocs: c.SourceContents, Chown: chown, Chmod: chmod,
		Dest:    s.absolute(c.DestPath),
		IntoDir: strings.HasSuffix(c.DestPath, "/") || path.Base(c.DestPath) == ".",
	}
	for _, heredoc := range c.SourceContents {
		if name := heredoc.Path; name != path.Base(name) || name == ".." || name == "." || name == "/" {
			return step, refuse("%.80q cannot be the name of a file", name)
		}
	}
	if _, err := parseChmod(chmod); err != nil {
		return step, err
	}
	return step, checkLocal(c.SourcePaths)
}

// argv turns the shell form or the exec form of a command into its arguments.
func (s *stage) argv(line instructions.ShellDependantCmdLine) []string {
	if !line.PrependShell {
		return line.CmdLine
	}
	interpreter := s.manifest.Shell
	if len(interpreter) == 0 {
		interpreter = []string{"/bin/sh", "-c"}
	}
	return append(slices.Clone(interpreter), strings.Join(line.CmdLine, " "))
}

// absolute takes a relative path to begin at the working directory.
func (s *stage) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.manifest.WorkDir, name)
}

// maxExpandedBytes bounds all that a Dockerfile's variables put into its text.
const maxExpandedBytes = 64 << 20

// replaceAll finds ${NAME//pattern/text}, which can repeat text for each byte of the value.
var replaceAll = regexp.MustCompile(`\$\{([^/${}:]+)//`)

// variables holds NAME=value.
type variables []string

func (v variables) get(name string) (string, bool) {
	for _, entry := range slices.Backward(v) {
		if key, value, _ := strings.Cut(entry, "="); key == name {
			return value, true
		}
	}
	return "", false
}

// with returns a copy of v in which name has that value.
func (v variables) with(name, value string) (variables, error) {
	if name == "" || strings.Contains(name, "=") {
		return nil, refuse("%.80q cannot be the name of a variable", name)
	}
	isName := func(entry string) bool { return strings.HasPrefix(entry, name+"=") }
	at := slices.IndexFunc(v, isName)
	if at < 0 {
		at = len(v)
	}
	v = slices.Insert(slices.DeleteFunc(slices.Clone(v), isName), at, name+"="+value)
	size := 0
	for _, entry := range v {
		size += len(entry)
	}
	if size > api.MaxEnvBytes {
		return nil, refuse("ENV and ARG come to more than the limit of %d bytes", api.MaxEnvBytes)
	}
	return v, nil
}

// predefined returns the ARGs that exist before the first line.
func predefined(target string) variables {
	v := variables{"TARGETSTAGE=" + target}
	for _, side := range []string{"BUILD", "TARGET"} {
		v = append(v, side+"PLATFORM=linux/"+runtime.GOARCH, side+"OS=linux", side+"OSVERSION=",
			side+"ARCH="+runtime.GOARCH, side+"VARIANT=")
	}
	return v
}

// isProxy reports whether an argument reaches RUN without an ARG, and is left out of its cache key.
func isProxy(name string) bool {
	return slices.Contains([]string{"http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"}, strings.ToLower(name))
}

// expander replaces variables, and keeps a few lines from growing to fill the host's memory.
type expander struct {
	vars  variables
	spent int
	// repeats is how often the word in hand may repeat a value.
	repeats int
}

// Get is for shell.Lex.
func (e *expander) Get(name string) (string, bool) {
	value, ok := e.vars.get(name)
	e.spend(len(value) * e.repeats)
	if e.spent > maxExpandedBytes {
		return "", ok
	}
	return value, ok
}

// Keys is for shell.Lex.
func (e *expander) Keys() []string {
	names := make([]string, len(e.vars))
	for i, entry := range e.vars {
		names[i], _, _ = strings.Cut(entry, "=")
	}
	return names
}

func (e *expander) spend(bytes int) { e.spent = min(e.spent+bytes, maxExpandedBytes+1) }

func (e *expander) expand(lex *shell.Lex, word string, vars variables) (string, error) {
	e.vars, e.repeats = vars, 1
	for _, match := range replaceAll.FindAllStringSubmatch(word, -1) {
		value, _ := vars.get(match[1])
		e.repeats = min(e.repeats*(len(value)+1), maxExpandedBytes)
	}
	e.spend(len(word) * e.repeats)
	expanded, _, err := lex.ProcessWord(word, e)
	if e.spent > maxExpandedBytes {
		return "", refuse("variables may expand the Dockerfile past the limit of %d bytes", maxExpandedBytes)
	} else if err != nil {
		return "", refuse("%s", summary(err.Error()))
	}
	return expanded, nil
}
