package templatebuild

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/jsonl"
)

// importLine is one line of an import list.
type importLine struct {
	number int
	entry  Entry
	// repeat marks a line that says just what an earlier one did.
	repeat bool

	// done is closed once err and template are final. A line that cannot be read has err from the start.
	done     chan struct{}
	err      error
	template api.Template
	// failure is set if the line failed by itself, and not because the import stopped.
	failure *Failure
}

// importList is a list's lines in order, and by name the first that has it.
type importList struct {
	lines  []*importLine
	byName map[string]*importLine
}

func readImportList(ctx context.Context, path string) (importList, error) {
	lines, err := console.ReadInput(ctx, path, jsonl.Read)
	if err != nil {
		return importList{}, err
	}
	if len(lines) == 0 {
		return importList{}, fmt.Errorf("%s lists no template", path)
	}
	list := importList{byName: map[string]*importLine{}}
	for _, text := range lines {
		line := &importLine{number: text.Number, done: make(chan struct{})}
		line.err = line.entry.decode(text, filepath.Dir(path))
		first, taken := list.byName[line.entry.Name]
		switch {
		case !taken:
			list.byName[line.entry.Name] = line
		case line.err != nil:
		case reflect.DeepEqual(first.entry, line.entry):
			line.repeat = true
		default:
			line.err = fmt.Errorf("line %d has this name for another template", first.number)
		}
		list.lines = append(list.lines, line)
	}
	return list, nil
}

func (e *Entry) decode(line jsonl.Line, dir string) error {
	if err := line.Decode(e); err != nil {
		return err
	}
	e.Template = e.RelativeTo(dir)
	if e.File != "" && !filepath.IsAbs(e.File) {
		e.File = filepath.Join(dir, e.File)
	}
	switch {
	case e.Name == "":
		return errors.New(`field "name" is missing or empty`)
	case e.Sources() != 1:
		return errors.New(`give exactly one of the fields "image", "dockerfile", "file" and "from"`)
	}
	return api.CheckName("name", e.Name)
}

var (
	dockerfileFrom  = regexp.MustCompile(`(?im)^\s*from\s+(?:--\S+\s+|\\\s+)*(\S+)(?:[ \t]+as[ \t]+(\S+))?[ \t\r]*$`)
	dockerfileCopy  = regexp.MustCompile(`--from=(\S+)`)
	dockerfileArg   = regexp.MustCompile(`(?im)^\s*arg\s+(\w+)=["']?([^\s"']*)`)
	dockerfileQuote = strings.NewReplacer(`"`, "", `'`, "")
)

// basesOf returns the names that a request may start from, which need not be those of templates.
// It serves only to order a list's builds, so it reads just the usual ways to write a Dockerfile.
func basesOf(req api.TemplateRequest) []string {
	if req.Dockerfile == nil {
		return strings.Fields(req.From)
	}
	text := req.Dockerfile.Text
	args := map[string]string{}
	for _, arg := range slices.Backward(dockerfileArg.FindAllStringSubmatch(text, -1)) {
		args[arg[1]] = arg[2]
	}
	maps.Copy(args, req.Dockerfile.Args)
	var bases, stages []string
	for _, match := range slices.Concat(dockerfileFrom.FindAllStringSubmatch(text, -1), dockerfileCopy.FindAllStringSubmatch(text, -1)) {
		base := os.Expand(dockerfileQuote.Replace(match[1]), func(name string) string { return args[name] })
		if base != "" && !slices.Contains(stages, strings.ToLower(base)) {
			bases = append(bases, base)
		}
		if len(match) > 2 {
			stages = append(stages, strings.ToLower(match[2]))
		}
	}
	return bases
}
