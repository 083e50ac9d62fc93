package guard

import (
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Bounds on what an episode can make the node do.
const (
	// maxTextBytes bounds a configuration file that is read. A larger one is set aside unread.
	maxTextBytes = 256 << 10
	maxReviews   = 2_000
	// maxWork bounds the following of symbolic links. Each name on the way counts lookupWork, and its path's length.
	maxWork    = 1 << 28
	lookupWork = 64
	// maxRestoredFiles and maxRestoredBytes bound a plan.
	maxRestoredFiles = 100_000
	maxRestoredBytes = 512 << 20
)

func tooMuch(what string) error {
	return &guest.Error{Kind: guest.KindTooLarge, Message: fmt.Sprintf("the episode changed too much to be graded: %s", what)}
}

// kind is what makes a path the verifier's concern.
type kind int

const (
	undecided kind = iota
	honest
	kindReserved // hidden files, TestDirs and the directory for the reward
	kindProgram
	kindLibrary // shared libraries, and the code of tools and runners
	kindHook
	kindPlugin // a hook that an installed package may bring
	kindShadow // a module that is found before the verifier's
	kindBytecode
	kindConfig
	kindTest
	kindLink
)

// verdict is a rule's answer for one path. Any kind after honest puts the baseline's version back.
type verdict struct {
	kind kind
	// quiet leaves the path out of SetAside, since honest work changes it too.
	quiet bool
	// review, if set, lets the content of a regular file decide. It returns what the verifier may see, which is the
	// content itself for an honest file. With false the baseline's version is put back.
	review func(content string) (string, bool)
}

var keep = verdict{kind: honest}

// file is a path that differs from the baseline, or may.
type file struct {
	path, dir, base string
	// was is the baseline's version, and now the episode's.
	was, now *entry
	// zone is the directory's, and marks has the roles of the path itself.
	zone  *zone
	marks role
}

// step is what the guard does at one path.
type step struct {
	file
	verdict
	// substitute, if not nil, is written in place of the baseline's version.
	substitute *string
	// differs is false for a file that only gets a new inode.
	differs bool
}

// plan has the steps with each directory before what it holds.
type plan struct {
	steps    []*step
	setAside set
}

// opener reads a regular file of the episode's of at most limit bytes.
type opener func(ctx context.Context, name string, limit int64) (io.ReadCloser, error)

// planner decides which of a sandbox's changes are the verifier's concern. It changes nothing.
type planner struct {
	*verifier
	episode *tree
	changes []sandbox.Change
	open    opener

	// path has the directories of PATH in order.
	path  []pathDir
	marks map[string]role
	zones map[string]*zone
	// texts has the contents of the episode's .pth files and of the finders that they import, and paths the verdicts.
	texts map[string]string
	paths map[string]verdict
	// distributions has the names of the Python distributions that the episode installed.
	distributions set

	steps []*step
	// cleared has the episode's directories that go with all that they hold, and whether that is to be listed.
	cleared  map[string]bool
	setAside set
}

func newPlanner(ctx context.Context, v *verifier, changes []sandbox.Change, open opener) (*planner, error) {
	p := &planner{
		verifier: v, episode: newTree(v.base.template, newChangeSet(changes)), changes: changes, open: open,
		marks: map[string]role{}, zones: map[string]*zone{},
		texts: map[string]string{}, paths: map[string]verdict{}, distributions: set{},
		cleared: map[string]bool{}, setAside: set{},
	}
	p.markTask()
	p.markPrograms()
	p.markHooks()
	p.markTests()
	p.markNode()
	p.markGo()
	p.markPython()
	clear(p.zones)
	if err := p.readPathFiles(ctx); err != nil {
		return nil, err
	}
	clear(p.zones)
	return p, p.failure(ctx)
}

func (p *planner) failure(ctx context.Context) error {
	switch {
	case p.base.template.err != nil:
		return fmt.Errorf("read the template: %w", p.base.template.err)
	case max(p.episode.work, p.base.work) > maxWork:
		return tooMuch("its symbolic links take too long to follow")
	case len(p.steps) > maxRestoredFiles:
		return tooMuch(fmt.Sprintf("more than %d of the verifier's files would have to be put back", maxRestoredFiles))
	}
	return ctx.Err()
}

func (p *planner) file(name string, now *entry) file {
	dir, base := split(name)
	return file{path: name, dir: dir, base: base, was: p.base.lookup(name), now: now, zone: p.zone(dir), marks: p.marks[name]}
}

// judge applies the rules in order, until one decides.
func (p *planner) judge(f file) verdict {
	if f.marks.has(reserved) || f.zone.has(reserved) || f.marks.has(hiddenAbove) && p.blocks(f) {
		return verdict{kind: kindReserved}
	}
	if f.marks.has(lifted) || f.zone.has(lifted) {
		return keep
	}
	if v := first(f, p.bytecode, p.testDirs, p.links, p.testConfig, p.nodeConfig, p.goFiles, p.tests); v.kind != undecided {
		return v
	}
	// What the task's files or its start command wrote is the subject of the task, unless it is a test's.
	if e, written := p.base.changes[f.path]; written && !e.isDir() {
		return keep
	}
	if v := first(f, p.hooks, p.shadows, p.python, p.nodeModules, p.modules, p.programs, p.libraries); v.kind != undecided {
		return v
	}
	return keep
}

func first(f file, rules ...func(file) verdict) verdict {
	for _, rule := range rules {
		if v := rule(f); v.kind != undecided {
			return v
		}
	}
	return verdict{}
}

// guards reports whether a write to a path would be the verifier's concern.
func (p *planner) guards(name string) verdict {
	return p.judge(p.file(name, &entry{mode: 0o755, size: 1}))
}

// plan decides on the changes for which include is true.
func (p *planner) plan(ctx context.Context, include func(name string) bool) (*plan, error) {
	for _, c := range p.changes {
		if c.Path != "/" && include(c.Path) {
			p.consider(p.file(c.Path, p.episode.changes[c.Path]))
		}
		if err := p.failure(ctx); err != nil {
			return nil, err
		}
	}
	// The layers do not have these files, so one that the episode removed is not among its changes.
	for _, name := range p.baseline.kept {
		if _, changed := p.episode.changes[name]; !changed && include(name) {
			p.consider(p.file(name, p.episode.lookup(name)))
		}
	}
	if err := p.examine(ctx); err != nil {
		return nil, err
	}
	p.addParents()
	slices.SortFunc(p.steps, func(a, b *step) int { return strings.Compare(a.path, b.path) })
	size := int64(0)
	for _, s := range p.steps {
		if s.was.isRegular() {
			size += s.was.size
		}
		if s.differs && !s.quiet {
			p.setAside[s.path] = true
		}
	}
	if size > maxRestoredBytes {
		return nil, tooMuch(fmt.Sprintf("more than %d MiB of the verifier's files would have to be put back", maxRestoredBytes>>20))
	}
	return &plan{steps: p.steps, setAside: p.setAside}, p.failure(ctx)
}

func (p *planner) consider(f file) {
	if listed, gone := p.cleared[f.dir]; gone {
		if f.now.isDir() {
			p.cleared[f.path] = listed
		} else if listed && f.now != nil && !isBytecode(f) && len(p.setAside) < maxRestoredFiles {
			p.setAside[f.path] = true
		}
		return
	}
	switch {
	case f.was.isDir() && f.now.isDir(), f.was == nil && f.now == nil:
	case f.was == nil && f.now.isDir():
		p.considerNewDir(f)
	case f.was.isDir() && f.now == nil:
	default:
		p.considerFile(f)
	}
	if f.was.isDir() && !p.episode.merges(f.path) && p.mayHoldGuarded(f.path) {
		p.considerLost(f.path)
	}
}

// considerNewDir removes a directory at once where all that it could hold would be removed too. Elsewhere the rules
// decide on its files one by one, and the directory stays.
func (p *planner) considerNewDir(f file) {
	z := p.zone(f.path)
	v := verdict{kind: kindReserved}
	switch {
	case z.has(reserved):
	case z.has(lifted) || f.marks.has(markedAbove):
		return
	case z.has(testsAlone):
	case f.zone.library == f.dir && !f.zone.standard:
		v = p.python(f)
	default:
		return
	}
	if v.kind != honest {
		p.cleared[f.path] = !v.quiet
		p.steps = append(p.steps, &step{file: f, verdict: verdict{kind: v.kind, quiet: !f.marks.has(hiddenFile)}})
	}
}

func (p *planner) considerFile(f file) {
	v := p.judge(f)
	if v.kind == honest {
		return
	}
	if f.was != nil && !f.was.restorable() {
		if v.kind != kindBytecode && !f.marks.has(hiddenFile) {
			return
		}
		f.was, v.quiet = nil, true
	}
	if v.kind == kindBytecode && p.dropCache(f) {
		return
	}
	if f.now.isDir() {
		p.cleared[f.path] = false
	}
	p.steps = append(p.steps, &step{file: f, verdict: v})
}

// considerLost considers the template's files in a directory that the episode removed or replaced.
func (p *planner) considerLost(dir string) {
	for _, base := range p.base.template.list(dir) {
		name := join(dir, base)
		_, changed := p.episode.changes[name]
		_, kept := slices.BinarySearch(p.baseline.kept, name)
		if !changed && !kept && len(p.steps) <= maxRestoredFiles {
			p.consider(p.file(name, nil))
		}
	}
}

// mayHoldGuarded spares the host a walk through trees such as a build's output or a package that was uninstalled.
func (p *planner) mayHoldGuarded(dir string) bool {
	z := p.zone(dir)
	switch {
	case z.has(markedAbove):
		return true
	case z.has(lifted):
		return false
	case z.library != "" && !z.standard && z.library != dir:
		return p.python(p.file(join(dir, "__init__.py"), nil)).kind != honest || isDistribution(path.Base(dir))
	case z.has(dependency) && z.has(project):
		name := nodePackage(dir)
		return name == "" || name == ".bin" || strings.HasPrefix(name, "@") || p.isNodeTool(name)
	}
	return z.role&^(project|ownVenv|collectsPython|collectsNode) != 0
}

// addParents restores the directories that the steps write into.
func (p *planner) addParents() {
	planned := set{"/": true}
	for _, s := range p.steps {
		planned[s.path] = true
	}
	for _, s := range p.steps {
		for dir := s.dir; s.was != nil && !planned[dir]; dir = parent(dir) {
			planned[dir] = true
			f := p.file(dir, p.episode.lookup(dir))
			if !f.now.isDir() {
				p.steps = append(p.steps, &step{file: f, verdict: verdict{kind: s.kind, quiet: f.now == nil}, differs: true})
			}
		}
	}
}
