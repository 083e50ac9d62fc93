package guard

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// installation is one of the template's Pythons, or a virtual environment.
type installation struct {
	prefix string
	// version is the name of its directory in lib, such as python3.11.
	version string
}

var (
	versionDir  = regexp.MustCompile(`^(python|pypy)\d\.\d+t?$`)
	namedPrefix = regexp.MustCompile(`([\w./-]+)/bin/(?:python|pytest|activate|conda)`)
	siteNames   = setOf("site-packages dist-packages")
)

// installations finds the Pythons on PATH, those that the verifier names, and the environments that it may activate.
func (v *verifier) installations() (found []installation) {
	prefixes := set{}
	add := func(prefix string) { prefixes.add(v.base.resolve(prefix)) }
	for _, dir := range slices.Concat(v.task.Path, []string{"/usr/bin", "/usr/local/bin"}) {
		dir = v.task.abs(dir)
		add(parent(dir))
		for _, name := range []string{"python3", "python"} {
			add(parent(parent(v.base.resolve(join(dir, name)))))
		}
	}
	if strings.Contains(v.text, "/bin/") {
		for _, match := range namedPrefix.FindAllStringSubmatch(v.text, -1) {
			add(v.task.abs(match[1]))
		}
	}
	add(v.task.abs(".venv"))
	add(v.task.abs("venv"))
	for _, prefix := range prefixes.sorted() {
		for _, env := range v.base.template.list(join(prefix, "envs")) {
			add(path.Join(prefix, "envs", env))
		}
	}
	for _, prefix := range prefixes.sorted() {
		for _, name := range v.base.template.list(v.base.resolve(join(prefix, "lib"))) {
			if strings.HasPrefix(name, "py") && versionDir.MatchString(name) {
				found = append(found, installation{prefix: prefix, version: name})
			}
		}
	}
	return found
}

// libraries returns where the standard library may be.
func (i installation) libraries() []string {
	return []string{path.Join(i.prefix, "lib", i.version), path.Join(i.prefix, "lib64", i.version)}
}

// sites returns the site directories that the installation would use if they existed.
func (i installation) sites() []string {
	var dirs []string
	for _, library := range i.libraries() {
		dirs = append(dirs, join(library, "site-packages"), join(library, "dist-packages"))
	}
	if i.prefix == "/usr" {
		local := "/usr/local/lib/" + i.version
		dirs = append(dirs, "/usr/lib/python3/dist-packages", local+"/dist-packages", local+"/site-packages")
	}
	return dirs
}

func (v *verifier) siteDirs(installations []installation) []string {
	dirs := set{}
	for _, i := range installations {
		for _, dir := range i.sites() {
			if dir := v.base.resolve(dir); v.base.lookup(dir).isDir() {
				dirs.add(dir)
			}
		}
	}
	return dirs.sorted()
}

// SiteDirs returns the site directories of the template's Pythons that the verifier may use.
func SiteDirs(layers []string, task Task) []string {
	v := &verifier{task: task, text: task.source(), base: newTree(newTemplate(layers), nil)}
	return v.siteDirs(v.installations())
}

func (p *planner) isStandardLibrary(dir string) bool {
	_, base := split(dir)
	return strings.HasPrefix(base, "py") && versionDir.MatchString(base) && p.base.lookup(join(dir, "os.py")) != nil
}

// isSite reports whether dir is a site directory of the template's, or a user's.
func (p *planner) isSite(dir string) bool {
	above, base := split(dir)
	if !siteNames[base] || !strings.HasPrefix(path.Base(above), "py") {
		return false
	}
	return p.base.lookup(above).isDir() || strings.HasSuffix(parent(above), "/.local/lib")
}

// markPython marks where the template's Pythons look for modules and for their own configuration.
func (p *planner) markPython() {
	homes := p.homes()
	for _, i := range p.baseline.pythons {
		for _, dir := range []string{i.prefix, join(i.prefix, "bin"), join(i.prefix, "lib"), join(i.prefix, "lib64")} {
			p.markDir(dir, prefixDir)
		}
		for _, dir := range i.libraries() {
			p.markDir(join(dir, "lib-dynload"), importDir)
		}
		for _, dir := range i.sites() {
			p.markDir(dir, siteDir|importDir)
		}
		for _, home := range homes {
			p.markDir(path.Join(home, ".local/lib", i.version, "site-packages"), siteDir|importDir)
		}
		p.markDir(join("/etc", i.version), hookDir)
	}
	for _, dir := range p.pathDirs() {
		if p.base.at(join(dir, "python3")) != nil || p.episode.at(join(dir, "python3")).isRegular() && p.which("python3") != "" {
			p.markDir(dir, prefixDir)
			p.markDir(parent(dir), prefixDir)
		}
	}
	if !p.usesPython() {
		return
	}
	for _, dir := range slices.Concat(p.workDirs(), p.searchPath("PYTHONPATH"), p.baseline.importDirs) {
		p.markDir(dir, importDir)
	}
	for _, name := range p.testFiles(".py") {
		// A runner imports a test from the first directory above it that is no package.
		dir := parent(name)
		for dir != "/" && (p.marks[join(dir, "__init__.py")].has(hiddenFile) || p.base.lookup(join(dir, "__init__.py")) != nil) {
			dir = parent(dir)
		}
		p.markDir(dir, importDir)
	}
}

func (v *verifier) usesPython() bool {
	return len(v.baseline.imports) > 0 || v.words.any("python", "python3", "pytest", "tox") || len(v.testFiles(".py")) > 0
}

func (v *verifier) usesPytest() bool {
	return v.baseline.imports.any("pytest", "_pytest") || v.words.any("pytest", "py.test")
}

// provides reports whether the template's Pythons have a top-level module.
func (v *verifier) provides(module string) bool {
	provided, known := v.provided[module]
	if known {
		return provided
	}
	for _, i := range v.baseline.pythons {
		for _, dir := range slices.Concat(i.libraries(), i.sites(), v.baseline.importDirs) {
			provided = provided || v.hasModule(v.base.resolve(dir), module)
		}
	}
	v.provided[module] = provided
	return provided
}

// hasModule reports whether the baseline has a module or a package in a resolved directory.
func (v *verifier) hasModule(dir, module string) bool {
	return v.base.lookup(join(dir, module+".py")) != nil || v.base.lookup(join(dir, module+"/__init__.py")) != nil
}
