package guard

import "strings"

// role is a set of things that a path is to the verifier.
type role uint32

// The roles that a directory passes on to all that lies under it.
const (
	lifted     role = 1 << iota // may_change covers it
	testsAlone                  // one of TestDirs
	reserved                    // a hidden file's path, or the directory for the reward
	project                     // the verifier's directory
	system                      // a tree of the template's libraries and code
	toolchain                   // a tree to which nothing may be added either
	ownVenv                     // a virtual environment that the episode made
	dependency                  // packages of Node or Go
	testTree                    // a directory of the project that is named for tests, and holds some that run
	collectsPython
	collectsNode

	inherited = 1<<iota - 1
)

// The roles of one path alone.
const (
	onPath     role = (inherited + 1) << iota
	binDir          // holds programs, though perhaps not on PATH
	libraryDir      // the dynamic loader searches it
	importDir       // Python imports from it
	siteDir         // Python reads its .pth files
	prefixDir       // Python looks in it for files that move its library
	pytestDir       // pytest reads its configuration files
	nodeDir         // Node's runners read its configuration files, and its node_modules
	goDir           // at or above a hidden test of Go
	goTestDir       // holds a hidden test of Go
	makeDir         // the verifier runs make in it
	hookDir         // a tool loads what it holds at start
	chained         // a link or a file to which a program's name leads
	hiddenFile
	hiddenAbove // a directory or link on the way to a reserved path or one of TestDirs
	runnerFile  // the baseline's runner collected tests from it
	toolFile    // a tool of the verifier reads it at start
	startFile   // a shell of the verifier reads it at start
	markedAbove // something under it has a role
)

func (r role) has(roles role) bool { return r&roles != 0 }

// zone is what a directory is to the verifier. It is worked out once for each directory from its parent's, so
// that the time for a change does not grow with its depth.
type zone struct {
	role
	// library is the directory of Python's modules that the directory lies in, and standard says that this is the
	// standard library.
	library  string
	standard bool
}

// mark gives roles to a resolved path.
func (p *planner) mark(name string, roles role) {
	p.marks[name] |= roles
	for name != "/" && !p.marks[parent(name)].has(markedAbove) {
		name = parent(name)
		p.marks[name] |= markedAbove
	}
}

// markDir gives roles to where a directory's name leads, in the baseline and in the episode. The roles must be ones
// that only add to what is guarded, since the episode chooses where its links lead.
func (p *planner) markDir(name string, roles role) {
	p.mark(p.base.resolve(name), roles)
	p.mark(p.episode.resolve(name), roles)
}

func (p *planner) zone(dir string) *zone {
	if z := p.zones[dir]; z != nil {
		return z
	}
	z := &zone{}
	if dir != "/" {
		*z = *p.zone(parent(dir))
		z.role &= inherited
	}
	p.enter(z, dir, p.marks[dir]|p.infer(dir, z))
	p.zones[dir] = z
	return z
}

// enter lets the nearest of the project and a system tree decide, since either can lie in the other.
func (p *planner) enter(z *zone, dir string, roles role) {
	standard := p.isStandardLibrary(dir)
	site := p.isSite(dir)
	switch {
	case standard || site:
		z.role &^= project | testTree | collectsPython
		z.library, z.standard = dir, standard
		roles |= importDir
	case roles.has(project):
		z.role &^= system | toolchain | dependency
		roles &^= system | toolchain
		z.library = ""
	case roles.has(system | toolchain):
		z.role &^= project
	}
	if site {
		roles |= siteDir
	}
	z.role |= roles
}

var (
	binNames = setOf("bin sbin libexec")
	// dataTrees lie in system trees, but nothing in them is a tool.
	dataTrees = setOf("/usr/share/doc /usr/share/man /usr/share/locale /usr/share/nginx /usr/local/share/doc /usr/lib/cgi-bin")
	// hwcaps are the subdirectories that glibc's loader prefers to their parent.
	hwcaps = setOf("glibc-hwcaps tls x86_64 haswell xeon_phi avx512_1 aarch64 atomics")
)

// infer returns the roles that follow from a directory's name. z has what it inherits, and may lose some of that.
func (p *planner) infer(dir string, z *zone) (roles role) {
	above, base := split(dir)
	if dir == "/" {
		return 0
	}
	if dataTrees[dir] {
		z.role &^= system
	}
	if binNames[base] && z.library == "" && (!z.has(project) || p.base.lookup(join(above, "pyvenv.cfg")) != nil) {
		roles |= binDir
	}
	if p.zone(above).has(libraryDir) && (hwcaps[base] || strings.HasSuffix(above, "/glibc-hwcaps")) {
		roles |= libraryDir
	}
	if base == "node_modules" || base == "vendor" && p.zone(above).has(goDir) {
		roles |= dependency
	}
	if z.has(project) && !z.has(dependency) && testDirNames[base] && p.marks[dir].has(markedAbove) {
		roles |= testTree
	}
	if strings.HasPrefix(base, ".") || roles.has(dependency) || base == "build" || base == "dist" {
		z.role &^= collectsPython | collectsNode
	}
	if p.isGoModule(dir) {
		roles |= toolchain
	}
	if p.episode.changes[join(dir, "pyvenv.cfg")] != nil && p.base.lookup(dir) == nil {
		roles |= ownVenv
		z.role &^= collectsPython
	}
	return roles
}
