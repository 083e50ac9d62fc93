package guard

import (
	"path"
	"regexp"
	"strings"
)

var (
	systemTrees = strings.Fields("/lib /lib32 /lib64 /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/share " +
		"/usr/local/lib /usr/local/lib64 /usr/local/libexec /usr/local/share")
	// goRelease is what the go command looks for on PATH when a go.mod asks for another release.
	goRelease = regexp.MustCompile(`^go1\.\d`)
	homeDir   = regexp.MustCompile(`^/(root|home/[^/]+)(/\.local)?$`)
)

// chains returns every link and file to which a program on PATH, the shell or a system tree leads.
func (v *verifier) chains() []string {
	found := set{}
	trace := func(name string) {
		end, links := v.base.trace(name)
		if len(links) > 0 {
			found.add(links...)
			found.add(end)
		}
	}
	for _, dir := range v.pathDirs() {
		trace(dir)
		dir = v.base.resolve(dir)
		for _, base := range v.base.template.list(dir) {
			trace(join(dir, base))
		}
	}
	for _, dir := range systemTrees {
		trace(dir)
	}
	if len(v.task.Shell) > 0 && path.IsAbs(v.task.Shell[0]) {
		trace(v.task.Shell[0])
		found.add(v.base.resolve(v.task.Shell[0]))
	}
	return found.sorted()
}

// pathDir is a directory on PATH, as the baseline and the episode resolve it.
type pathDir struct{ was, now string }

func (p *planner) markPrograms() {
	for _, dir := range systemTrees {
		p.mark(p.base.resolve(dir), system)
	}
	prefixes := set{}
	for _, dir := range p.pathDirs() {
		p.markDir(dir, onPath)
		p.path = append(p.path, pathDir{was: p.base.resolve(dir), now: p.episode.resolve(dir)})
		prefixes.add(p.base.resolve(dir))
	}
	for _, name := range p.baseline.chains {
		p.mark(name, chained)
		prefixes.add(parent(name))
	}
	for dir := range prefixes {
		p.markPrefix(dir)
	}
	for _, dir := range p.libraryDirs() {
		p.markDir(dir, libraryDir)
	}
}

// markPrefix takes the parent of a tool's bin directory, such as /opt/conda, for a system tree.
func (p *planner) markPrefix(bin string) {
	prefix, base := split(bin)
	if base != "bin" || rootDirs[prefix] || homeDir.MatchString(prefix) || !p.base.lookup(bin).isDir() {
		return
	}
	// A tool in the project is told from the project's own programs by a hidden directory, as in /root/.cargo/bin.
	if !within(prefix, p.cwd) || rootDirs[p.cwd] || strings.HasPrefix(prefix, p.cwd+"/.") {
		p.mark(prefix, system)
	}
}

// programs guards the template's programs, and the names by which the verifier finds them.
func (p *planner) programs(f file) verdict {
	inProject := f.zone.has(project) && !f.zone.has(dependency)
	switch {
	case f.was.isDir():
	case f.was == nil:
		if f.zone.has(onPath) && p.shadowsProgram(f) {
			return verdict{kind: kindProgram}
		}
	case f.zone.has(binDir) && (f.was.mode&0o111 != 0 || f.zone.has(system)), !inProject && (f.zone.has(onPath) || f.marks.has(chained)):
		return verdict{kind: kindProgram}
	}
	return verdict{}
}

func (p *planner) shadowsProgram(f file) bool {
	if goRelease.MatchString(f.base) {
		return p.words["go"]
	}
	earlier := false
	for _, dir := range p.path {
		earlier = earlier || f.dir == dir.was || f.dir == dir.now
		program := join(dir.was, f.base)
		if p.base.template.lookup(program) != nil && p.guards(program).kind != honest {
			return earlier && !p.isAlias(f.now, program)
		}
	}
	return false
}

// isAlias reports whether e is just another name for one of the baseline's programs.
func (p *planner) isAlias(e *entry, program string) bool {
	if !e.isLink() || !path.IsAbs(e.target) || e.target != path.Clean(e.target) {
		return false
	}
	return p.base.place(e.target) == program || e.target == p.base.resolve(program)
}
