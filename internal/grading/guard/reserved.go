package guard

import (
	"cmp"
	"io/fs"
	"path"

	"github.com/paddock-rl/paddock/api"
)

// rootDirs cannot be a project, though a verifier may start in one.
var rootDirs = setOf("/ /usr /usr/local /usr/bin /usr/sbin /usr/local/bin /usr/local/sbin " +
	"/bin /sbin /lib /usr/lib /usr/local/lib /usr/share /etc /opt")

// markTask marks the paths that the task itself names.
func (p *planner) markTask() {
	for _, dir := range p.workDirs() {
		if dir := p.base.resolve(dir); !rootDirs[dir] {
			p.mark(dir, project)
		}
	}
	for name := range p.task.Hidden {
		p.reserve(name, reserved|hiddenFile)
	}
	for _, name := range p.baseline.copies {
		p.reserve(name, reserved|hiddenFile)
	}
	for _, dir := range TestDirs(p.task) {
		p.reserve(dir, hiddenAbove)
		p.mark(p.base.resolve(dir), testsAlone|hiddenAbove)
	}
	p.reserve(api.VerifierDir, reserved)
	for _, name := range p.task.MayChange {
		p.lift(name)
	}
}

// lift marks a path of may_change as it is written, as the baseline resolves it, and where a link there leads.
func (p *planner) lift(name string) {
	p.base.work = 0 // the limit is for the episode's links
	place := p.base.place(name)
	end, links := p.base.trace(place)
	for _, name := range append(links, path.Clean(name), place, end) {
		p.mark(name, lifted)
	}
}

// reserve marks a path that the node will write to, and the way there.
func (p *planner) reserve(name string, roles role) {
	dir, links := p.base.trace(parent(name))
	p.mark(join(dir, path.Base(name)), roles)
	for _, step := range append(links, dir) {
		for ; !p.marks[step].has(hiddenAbove); step = parent(step) {
			p.mark(step, hiddenAbove)
		}
	}
}

// blocks reports whether a path on the way to a reserved one would stop or divert the node's write.
func (p *planner) blocks(f file) bool {
	return f.was.isLink() || f.now != nil && !f.now.isDir()
}

func (p *planner) testDirs(f file) verdict {
	if f.zone.has(testsAlone) {
		return verdict{kind: kindReserved}
	}
	return verdict{}
}

// renewal returns the steps that empty a directory and fill it as the baseline has it. There are none if that would
// lose a file that may change, or one whose content is not known.
func (p *planner) renewal(dir string) []*step {
	for name, roles := range p.marks {
		if roles.has(lifted) && (within(name, dir) || within(dir, name)) {
			return nil
		}
	}
	names := set{}
	for name := range p.base.changes {
		if within(name, dir) {
			names.add(name)
		}
	}
	p.base.template.walk(dir, names)
	empty := &entry{mode: fs.ModeDir | 0o755}
	steps := []*step{{file: file{path: dir, was: cmp.Or(p.base.lookup(dir), empty), now: empty}}}
	for _, name := range names.sorted() {
		was := p.base.lookup(name)
		if was == nil || name == dir {
			continue
		}
		if !was.restorable() {
			return nil
		}
		steps = append(steps, &step{file: file{path: name, was: was}})
	}
	return steps
}
