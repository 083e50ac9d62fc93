// Package templatefile reads and checks the description of a template, from a file in HCL or a line of an import list.
package templatefile

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/gohcl"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image/source"
)

// Template says how to build a template from what is on the user's machine. A file in HCL and a line
// of an import list have the same fields.
type Template struct {
	// Exactly one of these is the source. Image may be local, and Dockerfile a directory that holds one.
	Image      string `hcl:"image,optional" json:"image"`
	Dockerfile string `hcl:"dockerfile,optional" json:"dockerfile"`
	From       string `hcl:"from,optional" json:"from"`

	// These go with Dockerfile. The default Context is its directory.
	Context string            `hcl:"context,optional" json:"context"`
	Args    map[string]string `hcl:"args,optional" json:"args"`
	Target  string            `hcl:"target,optional" json:"target"`

	// The rest are as in api.TemplateRequest.
	Env                 map[string]string `hcl:"env,optional" json:"env"`
	User                string            `hcl:"user,optional" json:"user"`
	WorkDir             string            `hcl:"workdir,optional" json:"workdir"`
	Shell               []string          `hcl:"shell,optional" json:"shell"`
	Setup               []string          `hcl:"setup,optional" json:"setup"`
	Start               string            `hcl:"start,optional" json:"start"`
	Ready               string            `hcl:"ready,optional" json:"ready"`
	ReadyTimeoutSeconds int               `hcl:"ready_timeout_seconds,optional" json:"ready_timeout_seconds"`
}

// RelativeTo returns t with its relative paths starting at dir.
func (t Template) RelativeTo(dir string) Template {
	resolve := func(path string) string {
		if path == "" || filepath.IsAbs(path) {
			return path
		}
		// Join would clean the path, and so misread a .. that follows a symlink or an image's name.
		return strings.TrimPrefix(dir+string(filepath.Separator), "./") + path
	}
	if source.IsLocal(t.Image) {
		kind, path, _ := strings.Cut(t.Image, ":")
		t.Image = kind + ":" + resolve(path)
	}
	t.Dockerfile, t.Context = resolve(t.Dockerfile), resolve(t.Context)
	return t
}

// With returns t with whatever over sets, apart from a source. Env and Args are merged.
func (t Template) With(over Template) Template {
	t.Context, t.Target = cmp.Or(over.Context, t.Context), cmp.Or(over.Target, t.Target)
	t.Args, t.Env = merge(t.Args, over.Args), merge(t.Env, over.Env)
	t.User, t.WorkDir = cmp.Or(over.User, t.User), cmp.Or(over.WorkDir, t.WorkDir)
	t.Start, t.Ready = cmp.Or(over.Start, t.Start), cmp.Or(over.Ready, t.Ready)
	t.ReadyTimeoutSeconds = cmp.Or(over.ReadyTimeoutSeconds, t.ReadyTimeoutSeconds)
	if over.Shell != nil {
		t.Shell = over.Shell
	}
	if over.Setup != nil {
		t.Setup = over.Setup
	}
	return t
}

func merge(under, over map[string]string) map[string]string {
	if len(over) == 0 {
		return under
	}
	merged := map[string]string{}
	maps.Copy(merged, under)
	maps.Copy(merged, over)
	return merged
}

// Request returns the request for t, which lacks its source if that has to be read from this machine.
func (t Template) Request(name string) api.TemplateRequest {
	req := api.TemplateRequest{
		Name: name, From: t.From, Env: t.Env, User: t.User, WorkDir: t.WorkDir, Shell: t.Shell, Setup: t.Setup,
		Start: t.Start, Ready: t.Ready, ReadyTimeoutSeconds: t.ReadyTimeoutSeconds,
	}
	if !source.IsLocal(t.Image) {
		req.Image = t.Image
	}
	return req
}

// Validate returns the first mistake that shows without reading a file or calling the cluster.
func (t Template) Validate() error {
	if mistakes := t.mistakes(); len(mistakes) > 0 {
		return mistakes[0].err
	}
	return nil
}

// mistake has no field if it is about one that is missing.
type mistake struct {
	field string
	err   error
}

func (t Template) mistakes() (list []mistake) {
	add := func(field string, err error) {
		if err != nil {
			list = append(list, mistake{field, err})
		}
	}
	given := map[string]bool{
		"image": t.Image != "", "dockerfile": t.Dockerfile != "", "from": t.From != "",
		"context": t.Context != "", "args": len(t.Args) > 0, "target": t.Target != "",
	}
	sources := slices.DeleteFunc([]string{"image", "dockerfile", "from"}, func(field string) bool { return !given[field] })
	if len(sources) == 0 {
		add("", errors.New("the source is missing: give image, dockerfile or from"))
	} else if len(sources) > 1 {
		add(sources[1], fmt.Errorf("%s and %s are both a source: give only one", sources[0], sources[1]))
	}
	for _, field := range []string{"context", "args", "target"} {
		if given[field] && !given["dockerfile"] {
			add(field, fmt.Errorf("%s is only for a dockerfile", field))
		}
	}
	if given["image"] && !source.IsLocal(t.Image) {
		add("image", api.CheckImage("image", t.Image))
	}
	// The API's own rules are asked about one field at a time, so that a mistake has a place.
	ask := func(field string, alone api.TemplateRequest) {
		alone.Name, alone.From = "any", cmp.Or(alone.From, "any")
		add(field, alone.Validate())
	}
	ask("from", api.TemplateRequest{From: t.From})
	ask("env", api.TemplateRequest{Env: t.Env})
	ask("user", api.TemplateRequest{User: t.User})
	ask("workdir", api.TemplateRequest{WorkDir: t.WorkDir})
	ask("shell", api.TemplateRequest{Shell: t.Shell})
	ask("setup", api.TemplateRequest{Setup: t.Setup})
	ask("start", api.TemplateRequest{Start: t.Start})
	ask("ready", api.TemplateRequest{Ready: t.Ready})
	ask("ready_timeout_seconds", api.TemplateRequest{ReadyTimeoutSeconds: t.ReadyTimeoutSeconds})
	add("env", checkLiteral(t.Env))
	return list
}

var variableUse = regexp.MustCompile(`\$\{?(\w+)`)

// checkLiteral refuses PATH = "/opt/x:$PATH", which would build well and then find no program.
func checkLiteral(env map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(env)) {
		for _, use := range variableUse.FindAllStringSubmatch(env[name], -1) {
			if use[1] == name {
				return fmt.Errorf("env does not expand $%s: write the whole value, or use ENV in a Dockerfile", name)
			}
		}
	}
	return nil
}

const maxTemplateBytes = 1 << 20

// spacedHeredoc matches a heredoc's opening with spaces after it, which nobody sees and HCL refuses.
var spacedHeredoc = regexp.MustCompile(`(?m)(<<-?\w+)[ \t]+$`)

// FileError is what is wrong in a file. Its message has the first mistake, with its file and line.
type FileError struct {
	diagnostics hcl.Diagnostics
	files       map[string]*hcl.File
}

func (e *FileError) Error() string { return e.diagnostics.Error() }

// Report shows every mistake with the line that it is on. It quotes the file, control characters and all.
func (e *FileError) Report() string {
	var report strings.Builder
	_ = hcl.NewDiagnosticTextWriter(&report, e.files, 0, false).WriteDiagnostics(e.diagnostics) // A Builder never fails.
	return report.String()
}

// Read reads a template's file, in which relative paths start at the file's directory.
// Mistakes in it give a *FileError.
func Read(path string) (Template, error) {
	text, err := readHCL(path)
	if err != nil {
		return Template{}, err
	}
	var t Template
	file, diagnostics := hclsyntax.ParseConfig(text, path, hcl.InitialPos)
	if body, ok := file.Body.(*hclsyntax.Body); ok && !diagnostics.HasErrors() {
		diagnostics = t.decode(body, text)
	}
	if diagnostics.HasErrors() {
		// Attributes are visited in no fixed order.
		slices.SortStableFunc(diagnostics, func(a, b *hcl.Diagnostic) int { return offset(a) - offset(b) })
		return Template{}, &FileError{diagnostics: diagnostics, files: map[string]*hcl.File{path: file}}
	}
	return t.RelativeTo(filepath.Dir(path)), nil
}

func offset(d *hcl.Diagnostic) int {
	if d.Subject == nil {
		return 0
	}
	return d.Subject.Start.Byte
}

// ReadText reads a file of at most limit bytes, in UTF-8 or as its byte order mark says. Its error for a
// larger one calls the file what.
func ReadText(path string, limit int, what string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), int64(limit)+1))
	if len(text) > limit {
		return "", fmt.Errorf("%s is larger than %d MiB, which is too much for %s", path, limit>>20, what)
	}
	return string(text), err
}

func readHCL(path string) ([]byte, error) {
	text, err := ReadText(path, maxTemplateBytes, "a template's file")
	if err != nil {
		return nil, err
	}
	if strings.Contains(text, "\x00") {
		return nil, fmt.Errorf("%s is not text in UTF-8", path)
	}
	// HCL would leave carriage returns in heredocs, where they break scripts, and ends a heredoc only at a newline.
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text) + "\n"
	return []byte(spacedHeredoc.ReplaceAllString(text, "$1")), nil
}

func (t *Template) decode(body *hclsyntax.Body, text []byte) hcl.Diagnostics {
	diagnostics := hclsyntax.VisitAll(body, func(node hclsyntax.Node) hcl.Diagnostics { return traps(node, text) })
	if !diagnostics.HasErrors() {
		diagnostics = gohcl.DecodeBody(body, nil, t)
	}
	if diagnostics.HasErrors() {
		return diagnostics
	}
	for _, m := range t.mistakes() {
		where := body.MissingItemRange()
		if attribute, ok := body.Attributes[m.field]; ok {
			where = attribute.SrcRange
		}
		diagnostics = diagnostics.Extend(diagnose(where, "Invalid template", "%v.", m.err))
	}
	return diagnostics
}

// traps finds what HCL would read otherwise than it was meant, or refuse without saying what to do.
func traps(node hclsyntax.Node, text []byte) hcl.Diagnostics {
	written := string(node.Range().SliceBytes(text))
	switch node := node.(type) {
	case *hclsyntax.LiteralValueExpr:
		if node.Val.Type() != cty.Number {
			return nil
		}
		// An exponent is refused unseen, since 1e999999999 would take long to write out.
		if strings.ContainsAny(written, "eE") || node.Val.AsBigFloat().Text('f', -1) != written {
			return diagnose(node.Range(), "Ambiguous number", "%s would not stay as it is written: put it in quotes.", written)
		}
	case *hclsyntax.ScopeTraversalExpr:
		return diagnose(node.Range(), "Variables not allowed",
			`Put text in quotes. Inside quotes or a heredoc, write $${%s} to leave ${%[1]s} to the shell.`, written)
	case *hclsyntax.ObjectConsExpr:
		seen := map[string]bool{}
		for _, item := range node.Items {
			key, _ := item.KeyExpr.Value(nil) // Decoding reports a bad key.
			if !key.IsKnown() || key.IsNull() || key.Type() != cty.String {
				continue
			}
			if seen[key.AsString()] {
				return diagnose(item.KeyExpr.Range(), "Duplicate key", "%q is given twice.", key.AsString())
			}
			seen[key.AsString()] = true
		}
	}
	return nil
}

func diagnose(where hcl.Range, summary, format string, args ...any) hcl.Diagnostics {
	return hcl.Diagnostics{{Severity: hcl.DiagError, Summary: summary, Detail: fmt.Sprintf(format, args...), Subject: &where}}
}
