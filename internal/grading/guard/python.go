package guard

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

var (
	// judgingModules are the standard modules by which tests reach a verdict.
	judgingModules = setOf(`unittest doctest subprocess json re os posixpath genericpath pathlib filecmp difflib hashlib hmac
		math statistics decimal fractions random csv io glob fnmatch shutil tempfile socket ssl http urllib sqlite3 struct
		base64 collections functools itertools operator contextlib importlib runpy site encodings codecs traceback
		inspect ast types typing enum abc stat time datetime signal threading selectors argparse warnings textwrap`)
	pytestPackages = setOf("pytest _pytest pluggy iniconfig py")
	// judgingPackages are guarded if the tests name them.
	judgingPackages = setOf("requests urllib3 httpx hypothesis jsonschema deepdiff pexpect mock parameterized nose nose2")
	// arrayPackages have assertions in a subpackage, which is guarded if the tests name both.
	arrayPackages = setOf("numpy pandas torch")
	// probedModules are tried by the standard library, and exist on no Linux.
	probedModules = setOf("org java nt msvcrt winreg vms_lib apport_python_hook")

	moduleSuffixes   = setOf(".py .pyc .so")
	interpreterFiles = regexp.MustCompile(`^(pyvenv\.cfg|pybuilddir\.txt|.*\._pth|python\d+t?\.zip)$`)
)

func isCustomizer(module string) bool { return module == "sitecustomize" || module == "usercustomize" }

// moduleOf returns the module that a file makes importable, and the directory from which.
func moduleOf(f file) (dir, module string) {
	switch {
	case stem(f.base) == "__init__" && moduleSuffixes[path.Ext(f.base)]:
		return split(f.dir)
	case moduleSuffixes[path.Ext(f.base)], f.now.isLink() && f.base == stem(f.base):
		return f.dir, stem(f.base)
	}
	return "", ""
}

// loads reports whether a module is the interpreter's or the runner's.
func (v *verifier) loads(module string) bool {
	return v.baseline.imports[module] || v.usesPytest() && (pytestPackages[module] || v.baseline.plugins[module])
}

// judges reports whether the verifier reaches its verdict by a module.
func (v *verifier) judges(module string) bool {
	return v.loads(module) || v.words[module] && (judgingModules[module] || judgingPackages[module])
}

// claims reports whether a new top-level module would be taken for one of the verifier's. A module that the template
// lacks is the episode's to bring if the tests ask for it, or if it is an optional package that was installed.
func (p *planner) claims(module string) bool {
	if !p.judges(module) && (!arrayPackages[module] || !p.words[module]) {
		return false
	}
	if probedModules[module] || p.provides(module) {
		return true
	}
	return p.loads(module) && !p.words[module] && !p.distributions[distributionOf(module)]
}

// shadows guards the names by which Python finds its start-up hooks, the verifier's modules and the tests' helpers.
func (p *planner) shadows(f file) verdict {
	if (f.zone.has(prefixDir) || f.zone.has(onPath)) && !f.was.isDir() && interpreterFiles.MatchString(f.base) {
		return verdict{kind: kindHook}
	}
	dir, module := moduleOf(f)
	if module == "" {
		return verdict{}
	}
	z := p.zone(dir)
	if isCustomizer(module) && (z.has(importDir) || !p.isApart(dir) && !p.words[module]) {
		return verdict{kind: kindHook}
	}
	if f.was != nil {
		return verdict{}
	}
	sibling := join(dir, module+".py")
	if sibling != f.path && (p.marks[sibling].has(hiddenFile) || p.base.lookup(sibling) != nil && p.guards(sibling).kind != honest) {
		return verdict{kind: kindShadow}
	}
	if z.has(importDir) && p.isHiddenLibrary(module) {
		return verdict{kind: kindShadow}
	}
	// In a site directory the whole package is decided on. A module that changes its form is the same module.
	if z.has(importDir) && (z.library != dir || z.standard) && !p.hasModule(dir, module) && p.claims(module) {
		return verdict{kind: kindShadow}
	}
	return verdict{}
}

// isHiddenLibrary reports whether the tests import a hidden module from a directory other than their own. Python
// looks in a test's or a script's own directory first, but any other may come after the episode's.
func (p *planner) isHiddenLibrary(module string) bool {
	if !p.words[module] {
		return false
	}
	return slices.ContainsFunc(p.hidden, func(name string) bool {
		dir, base := split(name)
		if base != module+".py" || p.marks[join(dir, "__init__.py")].has(hiddenFile) {
			return false
		}
		return !slices.ContainsFunc(p.hidden, func(other string) bool {
			return parent(other) == dir && (isTestName(path.Base(other)) || p.isArgument(other))
		})
	})
}

// isApart reports whether the template's Pythons have no way to import from a directory that is not known to be on
// their path: it lies in a package, or belongs to a Python that the episode installed.
func (p *planner) isApart(dir string) bool {
	z := p.zone(dir)
	return z.has(ownVenv) || z.library != "" || versionDir.MatchString(path.Base(dir)) && p.base.lookup(dir) == nil
}

// python guards the standard library, and the runner's share of the site directories.
func (p *planner) python(f file) verdict {
	if v := p.siteHooks(f); v.kind != undecided {
		return v
	}
	if f.zone.library == "" || f.was.isDir() && f.now == nil {
		return verdict{}
	}
	rest := strings.TrimPrefix(f.path[len(f.zone.library)+1:], "lib-dynload/")
	top, below, _ := strings.Cut(rest, "/")
	if f.zone.standard {
		return p.standardModule(f, stem(top))
	}
	if isDistribution(top) {
		return p.sitePackage(f, moduleOfDistribution(top), "")
	}
	return p.sitePackage(f, stem(top), below)
}

func (p *planner) standardModule(f file, module string) verdict {
	guarded := p.loads(module) || judgingModules[module]
	switch {
	case f.was == nil && (!guarded || !p.hasModule(f.zone.library, module)):
		return keep
	case !guarded && p.words[module]:
		return keep
	}
	return verdict{kind: kindLibrary}
}

func (p *planner) sitePackage(f file, module, below string) verdict {
	switch {
	case f.was == nil && f.zone.library != debianSite && p.installsItself(module):
		return verdict{kind: kindLibrary, quiet: true}
	case p.loads(module):
		if f.was != nil || p.claims(module) {
			return verdict{kind: kindLibrary}
		}
	case p.distributions[distributionOf(module)]:
	case p.words[module] && judgingPackages[module] && p.provides(module):
		return verdict{kind: kindLibrary}
	case p.words[module] && arrayPackages[module] && p.words["testing"] && strings.Contains(below, "testing/") && f.was != nil:
		return verdict{kind: kindLibrary}
	}
	return keep
}

// installsItself reports whether the verifier installs a package of its runner, which it would not do if it
// found the episode's.
func (v *verifier) installsItself(module string) bool {
	return v.baseline.installed[module] && (v.loads(module) || strings.HasPrefix(module, "pytest_")) && !v.provides(module)
}

// debianSite belongs to dpkg, which would not install a package again whose files are gone.
const debianSite = "/usr/lib/python3/dist-packages"

func isDistribution(base string) bool {
	suffix := strings.ToLower(path.Ext(base))
	return suffix == ".dist-info" || suffix == ".egg-info"
}

// distributionName takes a name such as Some_Name-1.0.dist-info.
func distributionName(base string) string {
	name, _, _ := strings.Cut(strings.TrimSuffix(base, path.Ext(base)), "-")
	return strings.ToLower(name)
}

// distributionOf guesses the distribution that a top-level module comes with.
func distributionOf(module string) string {
	switch module {
	case "_pytest", "py":
		return "pytest"
	case "attr":
		return "attrs"
	}
	return strings.ToLower(module)
}

// moduleOfDistribution guesses the other way, from the name of the distribution's directory.
func moduleOfDistribution(base string) string {
	if name := distributionName(base); name != "attrs" {
		return name
	}
	return "attr"
}

const cacheDir = "__pycache__"

func isBytecode(f file) bool {
	return strings.HasSuffix(f.base, ".pyc") && strings.HasSuffix(f.dir, "/"+cacheDir)
}

// bytecode guards the cache of each module that is guarded itself, since Python can be told to trust a cache blindly.
func (p *planner) bytecode(f file) verdict {
	if f.base == cacheDir && f.now.isLink() && !sameKind(f.was, f.now) {
		return verdict{kind: kindLink}
	}
	if !isBytecode(f) || f.was.isDir() {
		return verdict{}
	}
	if p.guards(join(parent(f.dir), stem(f.base)+".py")).kind == honest {
		return keep
	}
	return verdict{kind: kindBytecode, quiet: true}
}

// dropCache removes a cache directory that the baseline lacks as a whole, which takes one call for all its files.
func (p *planner) dropCache(f file) bool {
	if p.base.lookup(f.dir) != nil {
		return false
	}
	p.cleared[f.dir] = false
	p.steps = append(p.steps, &step{file: p.file(f.dir, p.episode.lookup(f.dir)), verdict: verdict{kind: kindBytecode, quiet: true}})
	return true
}
