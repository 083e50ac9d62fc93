package guard

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// Perl, Ruby and Lua search several directories for a module, most of which do not exist until something is
// installed. These are known by their names.

var (
	moduleTrees = strings.Fields("/etc /usr/lib /usr/lib64 /usr/share /usr/local/lib /usr/local/lib64 /usr/local/share")
	moduleDir   = regexp.MustCompile(`^((site_|vendor_|core_)?(perl5?|ruby)|perl-base|lua|\d[\d.]*|\w+-linux[\w-]*)$`)
	interpreted = regexp.MustCompile(`perl|ruby|lua`)
	// moduleFiles has the suffixes of modules, with Perl's compiled form, and of scripts that use them.
	moduleFiles = setOf(".pm .pmc .pl .t .rb .lua")
)

// moduleDirs returns the template's directories of such modules, if the verifier uses any.
func (v *verifier) moduleDirs() (dirs []string) {
	if !v.uses("perl prove ruby rspec rake lua busted") && len(v.testFiles(moduleFiles.sorted()...)) == 0 {
		return nil
	}
	for queue := slices.Clone(moduleTrees); len(queue) > 0; queue = queue[1:] {
		if interpreted.MatchString(queue[0]) {
			dirs = append(dirs, queue[0])
		}
		for _, base := range v.base.template.list(queue[0]) {
			if moduleDir.MatchString(base) && v.base.lookup(join(queue[0], base)).isDir() {
				queue = append(queue, join(queue[0], base))
			}
		}
	}
	return dirs
}

// moduleName returns what is left of a path after the directory from which an interpreter would load it.
func moduleName(name string) (string, bool) {
	for _, tree := range moduleTrees {
		rest, ok := strings.CutPrefix(name, tree+"/")
		for ok && rest != "" {
			base, below, _ := strings.Cut(rest, "/")
			if !moduleDir.MatchString(base) {
				break
			}
			rest = below
		}
		if ok {
			return rest, interpreted.MatchString(strings.TrimSuffix(name, rest))
		}
	}
	return "", false
}

// modules sets aside a new file that would be loaded in place of one of the template's modules. In the project,
// which may have any names, that holds only for modules that judge.
func (p *planner) modules(f file) verdict {
	if len(p.baseline.moduleDirs) == 0 || f.was != nil || !moduleFiles[path.Ext(f.base)] && !f.now.isLink() {
		return verdict{}
	}
	module, found := moduleName(f.path)
	if found && module == "" {
		// The link stands for a whole directory of modules. Packages make such links, but to directories of that kind.
		if rest, inside := moduleName(p.episode.resolve(f.path)); !inside || rest != "" {
			return verdict{kind: kindShadow}
		}
		return verdict{}
	}
	if rest, ok := strings.CutPrefix(f.path, p.cwd+"/"); ok && !found {
		module = strings.TrimPrefix(rest, "lib/")
		found = moduleFiles[path.Ext(module)] && judgingCode.MatchString("/"+module)
	}
	if path.Ext(module) == ".pmc" {
		module = strings.TrimSuffix(module, "c")
	}
	provided := func(dir string) bool { return p.base.lookup(path.Join(dir, module)) != nil }
	if found && slices.ContainsFunc(p.baseline.moduleDirs, provided) && !p.isSubject(file{path: "/" + module, base: f.base}) {
		return verdict{kind: kindShadow}
	}
	return verdict{}
}
