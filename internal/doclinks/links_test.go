// Package doclinks_test checks the links between the repository's Markdown files.
package doclinks_test

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

var (
	fencePattern   = regexp.MustCompile("^\\s*(`{3,})")
	headingPattern = regexp.MustCompile(`^#+ (.+)`)
	codePattern    = regexp.MustCompile("`[^`]*`")
	linkPattern    = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	punctuation    = regexp.MustCompile(`[^\pL\pN _-]`)
)

// page is what a Markdown file has outside its code.
type page struct {
	anchors []string
	links   []string
}

func parse(text string) page {
	var p page
	fence := ""
	repeats := map[string]int{}
	for line := range strings.SplitSeq(text, "\n") {
		if fence != "" {
			if strings.TrimSpace(line) == fence {
				fence = ""
			}
			continue
		}
		if match := fencePattern.FindStringSubmatch(line); match != nil {
			fence = match[1]
			continue
		}
		if match := headingPattern.FindStringSubmatch(line); match != nil {
			p.anchors = append(p.anchors, anchor(match[1], repeats))
		}
		for _, match := range linkPattern.FindAllStringSubmatch(codePattern.ReplaceAllString(line, ""), -1) {
			p.links = append(p.links, match[1])
		}
	}
	return p
}

// anchor names a heading as GitHub does, which numbers the repeats of a name.
func anchor(heading string, repeats map[string]int) string {
	name := strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
	n := repeats[name]
	repeats[name]++
	if n == 0 {
		return name
	}
	return fmt.Sprintf("%s-%d", name, n)
}

// readPages parses every Markdown file, except in hidden directories and in those that hold build output or test data.
func readPages(t *testing.T, root fs.FS) map[string]page {
	t.Helper()
	pages := map[string]page{}
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		ignored := slices.Contains([]string{"bin", "dist", "testdata", "node_modules", "venv"}, entry.Name())
		if entry.IsDir() && (ignored || strings.HasPrefix(entry.Name(), ".")) {
			return fs.SkipDir
		}
		if path.Ext(name) != ".md" {
			return nil
		}
		text, err := fs.ReadFile(root, name)
		pages[name] = parse(string(text))
		return err
	})
	require.NoError(t, err)
	require.Contains(t, pages, "README.md")
	return pages
}

// brokenLinks lists each relative link whose file or heading does not exist, as "PAGE: LINK".
func brokenLinks(t *testing.T, root fs.FS) []string {
	t.Helper()
	var broken []string
	pages := readPages(t, root)
	for name, p := range pages {
		for _, link := range p.links {
			if strings.Contains(link, "://") {
				continue
			}
			file, fragment, _ := strings.Cut(link, "#")
			target := name
			if file != "" {
				target = path.Join(path.Dir(name), file)
			}
			_, err := fs.Stat(root, target)
			if err != nil || fragment != "" && !slices.Contains(pages[target].anchors, fragment) {
				broken = append(broken, name+": "+link)
			}
		}
	}
	slices.Sort(broken)
	return broken
}

func TestEveryRelativeLinkResolves(t *testing.T) {
	for _, link := range brokenLinks(t, os.DirFS("../..")) {
		t.Error("broken link in " + link)
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	root := fstest.MapFS{
		"README.md": {Data: []byte("[a](docs/a.md#its-run_code-1) [b](docs/b.md) [c](docs/a.md#comment) [d](https://example.com) `[e](e)`")},
		"docs/a.md": {Data: []byte("# It's `/run_code`\n## It's `/run_code`\n```sh\n# comment [f](f)\n```\n[g](../README.md) [h](#missing)")},
	}
	want := []string{"README.md: docs/a.md#comment", "README.md: docs/b.md", "docs/a.md: #missing"}
	require.Equal(t, want, brokenLinks(t, root))
}
