package build

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
)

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
