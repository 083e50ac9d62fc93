package build

import (
	"bufio"
	"errors"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

var (
	standardSyntax = regexp.MustCompile(`(^|/)docker/dockerfile(-upstream)?([:@]|$)`)
	remoteSource   = regexp.MustCompile(`^((https?|git|ssh)://|git@[^/:]+:)`)
)

// parsed is a Dockerfile before its variables are expanded.
type parsed struct {
	escape rune
	// globals are the ARGs before the first FROM.
	globals []*instructions.ArgCommand
	stages  []*instructions.Stage
}

// Check parses a Dockerfile, and returns an [Error] for the first line that is malformed or is not
// supported. What depends on a variable's value or on the builder's processor is left for the build,
// which refuses it before any step runs.
func Check(text string) error {
	_, err := parse(text)
	return err
}

func parse(text string) (*parsed, error) {
	if len(text) > MaxDockerfileBytes {
		return nil, refuse("the Dockerfile has %d bytes, and the limit is %d", len(text), MaxDockerfileBytes)
	}
	// BuildKit would leave the carriage returns in heredocs, where they break scripts.
	text = strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\r\n", "\n")
	if err := checkText(text); err != nil {
		return nil, err
	}
	tree, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		line := 1
		if e, ok := errors.AsType[*parser.LocationError](err); ok {
			line = max(line, firstLine(e.Locations[0]))
		}
		return nil, &Error{Line: line, Message: summary(err.Error())}
	}
	p := &parsed{escape: tree.EscapeToken}
	for i, node := range tree.AST.Children {
		if i == MaxSteps {
			return nil, atLine(node.StartLine, refuse("a Dockerfile may have %d instructions at most", MaxSteps))
		}
		if err := p.add(node); err != nil {
			return nil, atLine(node.StartLine, err)
		}
	}
	if len(p.stages) == 0 {
		return nil, atLine(tree.AST.EndLine, refuse("the Dockerfile has no FROM"))
	}
	return p, nil
}

func checkText(text string) error {
	// BuildKit recurses into each ${ without a limit, and a stack that overflows ends the process.
	// The two are counted apart, since a line may be continued between them.
	if min(strings.Count(text, "$"), strings.Count(text, "{")) > MaxBraced {
		return refuse("a Dockerfile may have ${ %d times at most: COPY long scripts from the context", MaxBraced)
	}
	for i, line := range strings.Split(text, "\n") {
		isComment := strings.HasPrefix(strings.TrimSpace(line), "#")
		switch {
		case strings.Contains(line, "\x00") || !isComment && !utf8.ValidString(line):
			return atLine(i+1, refuse("this is not text in UTF-8"))
		case len(line) >= bufio.MaxScanTokenSize-1:
			return atLine(i+1, refuse("the line is longer than %d bytes: break it with a backslash", bufio.MaxScanTokenSize-2))
		}
	}
	if syntax, _, location, ok := parser.DetectSyntax([]byte(text)); ok && !standardSyntax.MatchString(syntax) {
		return atLine(max(1, firstLine(location)), refuse("syntax %.80q is not supported, only docker/dockerfile", syntax))
	}
	return nil
}

func (p *parsed) add(node *parser.Node) error {
	instruction, err := instructions.ParseInstruction(node)
	if err != nil {
		return refuse("%s", summary(err.Error()))
	}
	if arg, ok := instruction.(*instructions.ArgCommand); ok && len(p.stages) == 0 {
		p.globals = append(p.globals, arg)
		return nil
	}
	if from, ok := instruction.(*instructions.Stage); ok {
		return p.addStage(from)
	}
	command, ok := instruction.(instructions.Command)
	if !ok || len(p.stages) == 0 {
		return refuse("only ARG may come before the first FROM")
	}
	p.stages[len(p.stages)-1].AddCommand(command)
	return checkCommand(command)
}

func (p *parsed) addStage(from *instructions.Stage) error {
	switch {
	case len(p.stages) == MaxStages:
		return refuse("a Dockerfile may have %d stages at most", MaxStages)
	case p.find(from.Name) >= 0:
		return refuse("an earlier stage is also named %q", from.Name)
	case from.Platform != "" && !strings.Contains(from.Platform, "$"):
		if _, err := architecture(strings.Trim(from.Platform, `"'`)); err != nil {
			return err
		}
	}
	p.stages = append(p.stages, from)
	return nil
}

// find returns the index of the stage with that name, or -1.
func (p *parsed) find(name string) int {
	return slices.IndexFunc(p.stages, func(s *instructions.Stage) bool { return name != "" && strings.EqualFold(s.Name, name) })
}

func checkCommand(command instructions.Command) error {
	switch c := command.(type) {
	case *instructions.OnbuildCommand:
		return refuse("ONBUILD is not supported")
	case *instructions.RunCommand:
		return checkRun(c)
	case *instructions.CopyCommand:
		switch {
		case c.Parents:
			return refuse("COPY --parents is not supported")
		case len(c.ExcludePatterns) > 0:
			return refuse("COPY --exclude is not supported: use .dockerignore")
		case strings.Contains(c.From, "$"):
			return refuse("--from cannot have a variable: add a stage, FROM %.80s AS name, and copy from that", printable(c.From))
		}
		return checkLocal(c.SourcePaths)
	case *instructions.AddCommand:
		if err := checkLocal(c.SourcePaths); err != nil {
			return err
		}
		switch {
		case len(c.ExcludePatterns) > 0:
			return refuse("ADD --exclude is not supported: use .dockerignore")
		case c.Checksum != "" || c.KeepGitDir != nil:
			return refuse("ADD --checksum and --keep-git-dir are for URLs, which are not supported: download with RUN")
		}
	}
	return nil
}

func checkRun(c *instructions.RunCommand) error {
	if strings.TrimSpace(strings.Join(c.CmdLine, "")) == "" {
		return refuse("RUN needs a command")
	}
	for _, flag := range slices.Sorted(slices.Values(c.FlagsUsed)) {
		if flag != "mount" && flag != "network" {
			return refuse("RUN --%s is not supported", flag)
		}
	}
	if network := instructions.GetNetwork(c); network != instructions.NetworkDefault {
		return refuse("RUN --network=%s is not supported: a build has the egress of its pool", network)
	}
	// A mount is parsed only when it is expanded, which a variable may have to wait for.
	hasVariable := false
	err := c.Expand(func(word string) (string, error) {
		hasVariable = hasVariable || strings.Contains(word, "$")
		return word, nil
	})
	if err == nil {
		return checkMounts(c)
	} else if !hasVariable {
		return refuse("RUN --mount: %s", summary(err.Error()))
	}
	return nil
}

func checkMounts(c *instructions.RunCommand) error {
	for _, mount := range instructions.GetMounts(c) {
		switch {
		case mount.Type != instructions.MountTypeCache:
			return refuse("RUN --mount=type=%s is not supported, only type=cache", mount.Type)
		case mount.From != "":
			return refuse("RUN --mount with from= is not supported: use COPY --from")
		case mount.Target == "":
			return refuse("RUN --mount needs a target")
		}
	}
	return nil
}

// checkLocal does not repeat the source, since a URL may hold a password.
func checkLocal(sources []string) error {
	if slices.ContainsFunc(sources, func(s string) bool { return remoteSource.MatchString(strings.TrimLeft(s, `"'`)) }) {
		return refuse("a URL or a git repository is not supported as a source: download it with RUN")
	}
	return nil
}

// architecture returns Go's name for the processor of a platform such as linux/x86_64, or "" if it has none.
func architecture(platform string) (string, error) {
	aliases := map[string]string{
		"amd64": "amd64", "amd64/v1": "amd64", "x86_64": "amd64", "x86-64": "amd64",
		"arm64": "arm64", "arm64/v8": "arm64", "aarch64": "arm64", "linux": "",
	}
	arch, ok := aliases[strings.TrimPrefix(strings.ToLower(platform), "linux/")]
	if !ok {
		return "", refuse("--platform=%.80q is not supported: sandboxes run linux/amd64 or linux/arm64", platform)
	}
	return arch, nil
}

func firstLine(location []parser.Range) int {
	if len(location) == 0 {
		return 0
	}
	return location[0].Start.Line
}
