package templatefile

import (
	"fmt"
	"io"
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
)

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
