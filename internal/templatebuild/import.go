package templatebuild

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/jsonl"
)

// failureLogLines is how much of a failed build's log is shown.
const failureLogLines = 10

// Summary counts the lines of a list by their outcome.
type Summary struct {
	Lines      int       `json:"-"`
	Built      int       `json:"built"`
	Skipped    int       `json:"skipped"`
	Duplicates int       `json:"duplicates"`
	Failed     int       `json:"failed"`
	Unfinished int       `json:"unfinished"`
	Failures   []Failure `json:"failures"`
}

// Failure is a line whose template was not built.
type Failure struct {
	Line  int    `json:"line"`
	Name  string `json:"name"`
	Error string `json:"error"`
	// Log is the end of the build's log.
	Log  []string `json:"log,omitempty"`
	path string
}

func (f Failure) String() string {
	if f.Name == "" {
		return fmt.Sprintf("%s:%d: %s", f.path, f.Line, f.Error)
	}
	return fmt.Sprintf("%s:%d: %.200s: %s", f.path, f.Line, f.Name, f.Error)
}

type importer struct {
	builder *Builder
	path    string
	list    importList
	// before is what the cluster had at the start.
	before map[string]api.Template

	mu       sync.Mutex
	progress io.Writer
	summary  Summary
}

// Import builds a template for each line of the list at path, parallel at once, and skips those that
// the cluster has from the same request. A line that fails stops no other. An error means that the whole
// import stopped; the summary is nil if it had not begun.
func Import(ctx context.Context, builder *Builder, path string, parallel int, progress io.Writer) (*Summary, error) {
	list, err := readImportList(ctx, path)
	if err != nil {
		return nil, err
	}
	before, err := builder.Client.Templates(ctx, "")
	if err != nil {
		return nil, err
	}
	im := &importer{
		builder: builder, path: path, list: list, before: map[string]api.Template{}, progress: progress,
		summary: Summary{Lines: len(list.lines), Unfinished: len(list.lines), Failures: []Failure{}},
	}
	for _, t := range before {
		im.before[t.Name] = t
	}
	// Lines start in order and wait only for earlier ones, so some line can always go on.
	builds, building := errgroup.WithContext(ctx)
	builds.SetLimit(parallel)
	for _, line := range list.lines {
		builds.Go(func() error {
			defer close(line.done)
			return im.process(building, line)
		})
	}
	err = builds.Wait()
	for _, line := range list.lines {
		if line.failure != nil {
			im.summary.Failures = append(im.summary.Failures, *line.failure)
		}
	}
	return &im.summary, err
}

func (im *importer) process(ctx context.Context, line *importLine) error {
	if line.repeat {
		im.finish(&im.summary.Duplicates, line.entry.Name+": listed before")
		return nil
	}
	var tail []string
	log := &console.LineWriter{Each: func(text string) { tail = append(tail[max(len(tail)-failureLogLines+1, 0):], text) }}
	if line.err == nil {
		line.err = im.ensure(ctx, line, log)
	}
	if line.err == nil {
		return nil
	}
	if err := im.fatal(ctx, line); err != nil {
		return err
	}
	log.Flush()
	line.failure = &Failure{Line: line.number, Name: line.entry.Name, Error: line.err.Error(), Log: tail, path: im.path}
	im.finish(&im.summary.Failed, line.failure.String(), tail...)
	return nil
}

// fatal returns the reason, if there is one, why every other line would fail as this one did.
func (im *importer) fatal(ctx context.Context, line *importLine) error {
	err := line.err
	if api.CodeOf(err) == api.CodeUnavailable {
		_, err = im.builder.Client.Template(ctx, line.entry.Name)
	}
	if code := api.CodeOf(err); code == api.CodeUnavailable || code == api.CodeUnauthorized {
		return err
	}
	return context.Cause(ctx)
}

func (im *importer) ensure(ctx context.Context, line *importLine, log io.Writer) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	plan, err := im.builder.plan(ctx, line.entry)
	if err != nil {
		return err
	}
	newest, err := im.awaitBases(ctx, line, basesOf(plan.request))
	if err != nil {
		return err
	}
	had := im.before[line.entry.Name]
	if !im.builder.NoCache && had.RequestDigest == plan.request.Digest() && !newest.After(had.BuiltAt) {
		line.template = had
		im.finish(&im.summary.Skipped, "")
		return nil
	}
	began := time.Now()
	if line.template, err = im.builder.build(ctx, plan, log); err != nil {
		return err
	}
	im.finish(&im.summary.Built, line.entry.Name+": built in "+console.Millis(time.Since(began).Milliseconds()))
	return nil
}

// awaitBases waits for the lines that make a line's bases, and returns when the newest base was built.
func (im *importer) awaitBases(ctx context.Context, line *importLine, bases []string) (newest time.Time, err error) {
	for _, name := range bases {
		base := im.before[name]
		switch maker := im.list.byName[name]; {
		case maker == nil:
		case maker == line:
			continue
		case maker.number > line.number:
			return newest, fmt.Errorf("its base %q must come first in the list, not on line %d", name, maker.number)
		default:
			select {
			case <-maker.done:
			case <-ctx.Done():
				return newest, context.Cause(ctx)
			}
			if maker.err != nil {
				return newest, fmt.Errorf("its base %q, on line %d, was not built", name, maker.number)
			}
			base = maker.template
		}
		if base.BuiltAt.After(newest) {
			newest = base.BuiltAt
		}
	}
	return newest, nil
}

// finish moves a line from Unfinished to another of the summary's counts, and shows its state if it has one.
func (im *importer) finish(count *int, state string, log ...string) {
	im.mu.Lock()
	defer im.mu.Unlock()
	*count++
	im.summary.Unfinished--
	if state != "" {
		fmt.Fprintf(im.progress, "[%d/%d] %s\n", im.summary.Lines-im.summary.Unfinished, im.summary.Lines, console.OneLine(state))
	}
	for _, text := range log {
		fmt.Fprintln(im.progress, "    "+text)
	}
}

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
