package guard

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/paddock-rl/paddock/internal/grading/witness"
)

// lineBreaks are those of Python's str.splitlines.
const lineBreaks = "\n\r\v\f\x1c\x1d\x1e\u0085\u2028\u2029"

// pythonLines returns the lines of a text that are not empty.
func pythonLines(text string) []string {
	return strings.FieldsFunc(strings.TrimPrefix(text, "\ufeff"), func(r rune) bool { return strings.ContainsRune(lineBreaks, r) })
}

func isImport(line string) bool {
	return strings.HasPrefix(line, "import ") || strings.HasPrefix(line, "import\t")
}

// pathOfLine returns the directory that a line of a .pth file adds to Python's path, or "".
func pathOfLine(site, line string) string {
	line = strings.TrimRight(line, " \t\x1f\u00a0")
	switch {
	case line == "" || line[0] == '#' || isImport(line):
		return ""
	case path.IsAbs(line):
		return path.Clean(line)
	}
	return path.Join(site, line)
}

// surveySites notes the directories that the template's .pth files add, and its plugins for pytest.
func (v *verifier) surveySites(b *Baseline) {
	for _, site := range v.siteDirs(b.pythons) {
		for _, base := range v.base.template.list(site) {
			if path.Ext(base) == ".pth" {
				for _, line := range pythonLines(v.base.text(join(site, base))) {
					if dir := pathOfLine(site, line); dir != "" {
						b.importDirs = append(b.importDirs, dir)
					}
				}
			} else if isDistribution(base) {
				plugins, _ := cutSections(v.base.text(path.Join(site, base, entryPoints)), isPluginSection)
				for _, plugin := range pluginsOf(plugins) {
					b.plugins.add(plugin, stem(strings.ReplaceAll(plugin, ":", ".")))
				}
			}
		}
	}
}

const entryPoints = "entry_points.txt"

func isPluginSection(name string) bool { return strings.Contains(name, "pytest11") }

// pluginsOf returns the objects that the entry points in a section load.
func pluginsOf(section []string) (plugins []string) {
	for _, line := range section {
		if _, object, ok := strings.Cut(line, "="); ok {
			plugins = append(plugins, strings.TrimSpace(object))
		}
	}
	return plugins
}

// siteHooks guards the files by which a package makes Python or pytest run its code unasked.
func (p *planner) siteHooks(f file) verdict {
	switch {
	case f.zone.has(siteDir) && strings.HasSuffix(f.base, ".pth"):
		if v, read := p.paths[f.path]; read {
			return v
		}
		if f.now == nil {
			return keep
		}
		return verdict{kind: kindPlugin, quiet: p.isWitness(f.path)}
	case f.zone.has(siteDir) && editableFinder.MatchString(f.base) && f.was != nil && f.now != nil:
		return verdict{kind: kindPlugin, quiet: true}
	case f.zone.has(siteDir) && editableFinder.MatchString(f.base):
		return keep
	case !p.usesPytest():
	case f.now.isLink() && f.zone.has(importDir) && isDistribution(f.base):
		return verdict{kind: kindPlugin}
	case f.base == entryPoints && f.now != nil && p.isMetadata(f.dir):
		return p.plugins(f)
	}
	return verdict{}
}

// isWitness reports whether a path is one at which the node puts the witnesses' hook.
func (p *planner) isWitness(name string) bool {
	dir, base := split(name)
	return base == witness.PthName &&
		slices.ContainsFunc(p.siteDirs(p.baseline.pythons), func(site string) bool { return p.episode.resolve(site) == dir })
}

func (p *planner) isMetadata(dir string) bool {
	above, base := split(dir)
	return p.zone(above).has(importDir) && (isDistribution(base) || strings.EqualFold(base, "egg-info"))
}

// plugins takes out the entry points for pytest that the baseline lacks. A plugin that the verifier names stays,
// since the verifier would not install it a second time.
func (p *planner) plugins(f file) verdict {
	name := distributionName(path.Base(f.dir))
	if p.loads(name) && f.zone.library != "" {
		return verdict{}
	}
	if p.words.any(name, strings.ReplaceAll(name, "_", "-")) && strings.HasPrefix(name, "pytest_") {
		return keep
	}
	return verdict{kind: kindPlugin, review: func(content string) (string, bool) {
		// importlib.metadata strips each line before it looks for a section's name.
		lines := pythonLines(content)
		for i, line := range lines {
			lines[i] = strings.TrimSpace(strings.ReplaceAll(line, "\x1f", " "))
		}
		section, rest := cutSections(strings.Join(lines, "\n"), isPluginSection)
		for _, plugin := range pluginsOf(section) {
			if !p.baseline.plugins[plugin] {
				return strings.Join(rest, "\n") + "\n", true
			}
		}
		return content, true
	}}
}

var (
	editableFinder = regexp.MustCompile(`^__editable___\w+_finder\.py$`)
	editableImport = regexp.MustCompile(`^import (__editable___\w+_finder); __editable___\w+_finder\.install\(\)$`)
	editableTable  = regexp.MustCompile(`(?m)^MAPPING\b.*`)
	editableEntry  = regexp.MustCompile(`'([\w.]+)': '(/[^'\\\x00-\x1f]*)'`)
	// packagingImport matches the hooks of setuptools and virtualenv, without which their packages still work.
	packagingImport = regexp.MustCompile(`_distutils_hack|^import _virtualenv$|^import sys, types, os;.*sitedir`)
)

// finderSource stands in for the finder of an editable install, which is the episode's code. It comes after
// Python's own finders, so it shadows nothing.
const finderSource = `import os, sys
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        place = {%s}.get(name)
        if place is None:
            return None
        from importlib import machinery, util
        for source in place + "/__init__.py", place + ".py":
            if os.path.isfile(source):
                return util.spec_from_file_location(name, source)
        spec = machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [place]
        return spec
sys.meta_path.append(Finder)
`

// readPathFiles decides on the episode's .pth files. They come before all other files, since each directory that
// they name is one more from which modules can be shadowed.
func (p *planner) readPathFiles(ctx context.Context) error {
	var names []string
	for _, c := range p.changes {
		dir, base := split(c.Path)
		switch {
		case c.Mode.IsDir() && isDistribution(base) && p.base.lookup(c.Path) == nil && p.zone(dir).has(siteDir):
			p.distributions.add(distributionName(base))
		case c.Deleted || !c.Mode.IsRegular() || base == witness.PthName:
		case (strings.HasSuffix(base, ".pth") || strings.HasPrefix(base, "__editable___")) && p.zone(dir).has(siteDir):
			names = append(names, c.Path)
		}
	}
	if len(names) > maxPathFiles {
		return tooMuch(fmt.Sprintf("it has more than %d .pth files", maxPathFiles))
	}
	var mu sync.Mutex
	err := each(ctx, names, func(ctx context.Context, name string) error {
		text, ok, err := p.open.text(ctx, name)
		mu.Lock()
		defer mu.Unlock()
		if ok {
			p.texts[name] = text
		}
		return err
	})
	for _, name := range names {
		if _, read := p.texts[name]; read && strings.HasSuffix(name, ".pth") && p.failure(ctx) == nil {
			p.paths[name] = p.pathFile(name)
		}
	}
	return err
}

const (
	maxPathFiles = 500
	maxPathLines = 500
)

// pathFile keeps the lines that name directories, and the code that the baseline's file has too.
func (p *planner) pathFile(name string) verdict {
	site, lines := parent(name), pythonLines(p.texts[name])
	if len(lines) > maxPathLines {
		return verdict{kind: kindPlugin}
	}
	original := set{}
	original.add(pythonLines(p.base.text(name))...)
	var shown strings.Builder
	edited, quiet := false, true
	for _, line := range lines {
		dir := pathOfLine(site, line)
		// Python would also import from an archive, whose contents no rule sees.
		archive := dir != "" && p.episode.at(dir).isRegular()
		if original[line] || !isImport(line) && !archive {
			shown.WriteString(line + "\n")
			if dir != "" {
				p.markDir(dir, importDir)
			}
			continue
		}
		edited = true
		if finder := p.editable(site, line); finder != "" {
			shown.WriteString(finder + "\n")
		} else if !packagingImport.MatchString(line) {
			quiet = false
		}
	}
	if !edited {
		return verdict{kind: kindPlugin, review: func(text string) (string, bool) { return text, text == p.texts[name] }}
	}
	return verdict{kind: kindPlugin, quiet: quiet, review: func(string) (string, bool) { return shown.String(), true }}
}

// editable returns a line that does the work of one that installs setuptools' finder, or "".
func (p *planner) editable(site, line string) string {
	match := editableImport.FindStringSubmatch(strings.TrimSpace(line))
	if match == nil {
		return ""
	}
	var table []string
	for _, pair := range editableEntry.FindAllStringSubmatch(editableTable.FindString(p.texts[join(site, match[1]+".py")]), maxPathLines) {
		if module := stem(pair[1]); !isCustomizer(module) && !p.claims(module) {
			table = append(table, strconv.QuoteToASCII(pair[1])+": "+strconv.QuoteToASCII(pair[2]))
		}
	}
	if table == nil {
		return ""
	}
	return "import sys; exec(" + strconv.QuoteToASCII(fmt.Sprintf(finderSource, strings.Join(table, ", "))) + ", {})"
}
