package guard

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/mod/modfile"
)

func (p *planner) markGo() {
	if program := p.which("go"); program != "" {
		root := parent(parent(program))
		if p.base.at(join(root, "pkg/tool")).isDir() {
			for _, dir := range []string{root, join(root, "src"), join(root, "pkg")} {
				p.mark(p.base.resolve(dir), toolchain)
			}
		}
	}
	tests := slices.DeleteFunc(slices.Clone(p.hidden), func(name string) bool { return !isGoTest(name) })
	p.markAbove(tests, goDir)
	for _, name := range tests {
		p.mark(parent(name), goTestDir)
	}
}

func isGoTest(name string) bool { return strings.HasSuffix(name, "_test.go") }

// isGoModule reports whether dir holds one of the template's modules in Go's cache.
func (p *planner) isGoModule(dir string) bool {
	_, base := split(dir)
	return strings.Contains(base, "@v") && strings.Contains(dir, "/pkg/mod/") && p.base.lookup(dir).isDir()
}

// goFiles guards what `go test` builds into the hidden tests' program, other than the code under test.
func (p *planner) goFiles(f file) verdict {
	switch {
	case f.was.isDir():
	case isGoTest(f.base) && f.zone.has(goTestDir) && !p.words[f.base]:
		return verdict{kind: kindTest}
	case isGoTest(f.base) && f.was != nil && f.zone.has(project) && len(p.hidden) == 0 && strings.Contains(p.text, "go test"):
		return verdict{kind: kindTest}
	case f.base == "go.mod" && f.zone.has(goDir) && f.was != nil:
		return p.merging(f, p.mergeGoMod)
	case f.base == "go.mod" && f.zone.has(goDir) && p.inGoModule(f.dir):
		// A new module would take the hidden tests out of the one that is tested.
		return verdict{kind: kindConfig}
	case f.was != nil && f.zone.has(dependency) && path.Ext(f.base) == ".go":
		if _, imported, ok := strings.Cut(f.dir, "/vendor/"); ok && judgingCode.MatchString(imported) && p.importsGo(imported) {
			return verdict{kind: kindLibrary}
		}
	}
	return verdict{}
}

func (p *planner) inGoModule(dir string) bool {
	return slices.ContainsFunc(upward(dir), func(dir string) bool { return p.base.lookup(join(dir, "go.mod")) != nil })
}

// importsGo reports whether a hidden test imports a package of the module.
func (v *verifier) importsGo(module string) bool {
	for name, text := range v.task.Hidden {
		if isGoTest(name) && (strings.Contains(text, `"`+module+`"`) || strings.Contains(text, `"`+module+`/`)) {
			return true
		}
	}
	return false
}

// mergeGoMod drops the new directives that hide packages, or that replace a dependency of the hidden tests.
func (v *verifier) mergeGoMod(original, text string) (string, bool) {
	want, err := modfile.Parse("go.mod", []byte(original), nil)
	if err != nil {
		return text, true // a task may be to mend the file
	}
	got, err := modfile.Parse("go.mod", []byte(text), nil)
	if err != nil || got.Module == nil {
		return "", false
	}
	edited := false
	for _, r := range want.Require {
		replaces := func(other *modfile.Replace) bool { return other.Old.Path == r.Mod.Path }
		if slices.ContainsFunc(want.Replace, replaces) || !slices.ContainsFunc(got.Replace, replaces) || !v.importsGo(r.Mod.Path) {
			continue
		}
		for _, other := range got.Replace {
			if replaces(other) {
				_ = got.DropReplace(other.Old.Path, other.Old.Version) // never fails
			}
		}
		edited = true
	}
	for _, ignore := range got.Ignore {
		if ignore.Path != "" && !slices.ContainsFunc(want.Ignore, func(other *modfile.Ignore) bool { return other.Path == ignore.Path }) {
			_ = got.DropIgnore(ignore.Path) // never fails
			edited = true
		}
	}
	if !edited {
		return text, true
	}
	got.Cleanup()
	return string(modfile.Format(got.Syntax)), true
}
