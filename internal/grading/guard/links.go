package guard

import (
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

var (
	processLink = regexp.MustCompile(`^/proc/[^/]+(?:/task/[^/]+)?/(cwd|root)$`)
	// descriptor leaves out stdout and stderr, to which servers link their logs.
	descriptor = regexp.MustCompile(`^/dev/stdin$|^/(dev|proc/[^/]+(/task/[^/]+)?)/fd(/(0|[3-9]|\d\d+))?$`)
)

// links sets aside a symbolic link through which the verifier would take its own files for the episode's.
func (p *planner) links(f file) verdict {
	if !f.now.isLink() || sameKind(f.was, f.now) {
		return verdict{}
	}
	end := p.destination(f.path)
	// No listing shows where a name in /dev, such as one in /dev/shm, leads on to.
	unseen := within(end, "/dev") && !plainDevices[end] && end != "/dev/stdout" && end != "/dev/stderr" && p.words[f.base]
	if unseen || descriptor.MatchString(end) || p.isTheVerifiers(end) {
		return verdict{kind: kindLink}
	}
	return verdict{}
}

// destination returns where a path leads for a process of the verifier.
func (p *planner) destination(name string) string {
	end, _ := p.episode.follow(name, func(at string) (string, bool) {
		if strings.HasPrefix(at, "/proc/") {
			match := processLink.FindStringSubmatch(at)
			if match != nil && match[1] == "cwd" {
				return p.cwd, true
			}
			return "/", match != nil
		}
		if at == "/dev/fd" {
			return "/proc/self/fd", true
		}
		// What the episode has at or above a reserved path will be gone.
		e := p.episode.lookup(at)
		if p.marks[at].has(hiddenAbove) {
			e = p.base.lookup(at)
		}
		if !e.isLink() || p.marks[at].has(reserved) {
			return "", false
		}
		return e.target, true
	})
	return end
}

// isTheVerifiers reports whether all that will be at a resolved path comes from the verifier.
func (p *planner) isTheVerifiers(name string) bool {
	roles := p.marks[name]
	if name != "/" {
		roles |= p.zone(parent(name)).role & inherited
	}
	if roles.has(reserved) || roles.has(testsAlone) && !roles.has(lifted) {
		return true
	}
	return roles.has(hiddenAbove) && p.holdsHidden(name) && p.base.lookup(name) == nil && !p.holdsChanges(name)
}

func (p *planner) holdsHidden(dir string) bool {
	at, _ := slices.BinarySearch(p.hidden, dir+"/")
	return at < len(p.hidden) && within(p.hidden[at], dir)
}

func (p *planner) holdsChanges(dir string) bool {
	at, _ := slices.BinarySearchFunc(p.changes, dir+"/", func(c sandbox.Change, name string) int { return strings.Compare(c.Path, name) })
	return at < len(p.changes) && within(p.changes[at].Path, dir)
}
