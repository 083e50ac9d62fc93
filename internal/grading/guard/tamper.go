package guard

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// A false alarm here is a wrong 0, and tests may well run an episode's installer or hand it a file to change. So only
// some of what the guard would have set aside counts as tampering when it happens while the verifier runs.

const (
	maxJudgingFiles = 64
	maxJudgingBytes = 16 << 20
	maxWatched      = 24
)

var (
	// comparers are the programs whose answer is a verdict, and that no honest installer brings.
	comparers        = setOf("diff cmp comm grep egrep fgrep cat test sort head tail wc tr cut sed md5sum sha1sum sha256sum sh bash dash")
	interpreters     = setOf("sh bash python python3 node ruby perl source .")
	packageDatabases = setOf("/var/lib/dpkg/status /lib/apk/db/installed /var/lib/rpm/rpmdb.sqlite")
	installCommand   = regexp.MustCompile(`\b(pip3?|apt|apt-get|apk|dnf|yum|conda|npm|yarn|pnpm|uv)\b.*\b(install|add|sync|ci|upgrade)\b`)
)

// judgingFile is a hidden file that decides the verdict, as opposed to an input that the episode's code may change.
type judgingFile struct {
	path string
	// digest is empty for a large or binary file until Arm has read it.
	digest string
}

// judgingFiles returns the answers first, since only so many files are checked.
func (v *verifier) judgingFiles() (files []judgingFile) {
	names := Answers(v.task)
	answers := len(names)
	for name, text := range v.task.Hidden {
		if text != "" && !slices.Contains(names[:answers], name) && v.isJudging(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names[answers:])
	for _, name := range names[:min(len(names), maxJudgingFiles)] {
		file := judgingFile{path: name}
		if text := v.task.Hidden[name]; text != "" {
			file.digest, _ = digestOf(strings.NewReader(text)) // reading a string cannot fail
		}
		files = append(files, file)
	}
	return files
}

func (v *verifier) isJudging(name string) bool {
	dir, base := split(name)
	if pytestFiles[base] || saysAnswer(base) || expectation.MatchString(path.Base(dir)) {
		return true
	}
	if !scriptSuffixes[path.Ext(base)] {
		return false
	}
	imported := strings.Contains(v.text, "import "+stem(base)+"\n") || strings.Contains(v.text, "from "+stem(base)+" import")
	collected := isGoTest(base) || nodeTest.MatchString(base) || slices.Contains(v.baseline.testFiles, name)
	run := slices.ContainsFunc(v.calls, func(c call) bool {
		return c.program() == base || len(c.args) > 1 && interpreters[c.program()] && path.Base(c.args[1]) == base
	})
	return imported || collected || run || v.isJudge(base) && v.calledByName(base)
}

// alteredFiles returns the files that are gone, or that do not have their digest.
func alteredFiles(ctx context.Context, open opener, files []judgingFile) (altered []string, err error) {
	var mu sync.Mutex
	err = each(ctx, files, func(ctx context.Context, f judgingFile) error {
		digest, err := open.digest(ctx, f.path, maxJudgingBytes)
		mu.Lock()
		defer mu.Unlock()
		if f.digest != "" && digest != f.digest {
			altered = append(altered, f.path)
		}
		return err
	})
	return altered, err
}

// isFresh reports whether a path was written since an earlier listing.
func isFresh(earlier changeSet, name string, now *entry) bool {
	was, listed := earlier[name]
	return !listed || (was == nil) != (now == nil) || now != nil && was.stamp != now.stamp
}

// Arm starts to watch for tampering, once the hidden tests and the witnesses are in place. view is the agent in the
// verifier's view, and othersRun says that processes of the episode live on.
func (g *Guard) Arm(ctx context.Context, view *guest.Client, othersRun bool) error {
	g.view, g.armed = view, g.planner.episode.changes
	g.judging = slices.DeleteFunc(g.planner.judgingFiles(), func(f judgingFile) bool { return g.planner.baseline.written[f.path] })
	for i, f := range g.judging {
		if f.digest == "" {
			digest, err := openerOf(view).digest(ctx, f.path, maxJudgingBytes)
			if err != nil {
				return err
			}
			g.judging[i].digest = digest
		}
	}
	g.watched = g.planner.hookDirs(othersRun)
	err := each(ctx, g.watched, func(ctx context.Context, dir string) error {
		return unlessRefused(dir, g.sandbox.Agent.Watch(ctx, watchID(dir), guest.File{Path: dir}, false))
	})
	if err != nil || !othersRun {
		return err
	}
	// A daemon may have planted a file again before the watches began.
	return g.compare(ctx)
}

func watchID(dir string) string { return "guard:" + dir }

// hookDirs returns the directories in which a file could take effect and remove itself again. Without a daemon only
// those are worth the time in which a program or a start-up hook would be found.
func (p *planner) hookDirs(othersRun bool) (dirs []string) {
	wanted := []role{onPath}
	if p.usesPython() {
		wanted = append(wanted, siteDir)
	}
	if othersRun {
		wanted = append(wanted, hookDir, pytestDir, importDir, prefixDir)
	}
	for _, roles := range wanted {
		found := set{}
		for dir, marks := range p.marks {
			if marks.has(roles) && !slices.Contains(dirs, dir) && p.episode.lookup(dir).isDir() && !p.zone(dir).has(lifted|testsAlone) {
				found.add(dir)
			}
		}
		dirs = append(dirs, found.sorted()...)
	}
	return dirs[:min(len(dirs), maxWatched)]
}

// Tampered returns the sorted paths of the verifier's tools and hidden files that changed since Apply.
func (g *Guard) Tampered(ctx context.Context) ([]string, error) {
	if err := g.compare(ctx); err != nil {
		return nil, err
	}
	if err := g.readWatches(ctx); err != nil {
		return nil, err
	}
	found, err := listDevices(ctx, g.sandbox.Agent)
	if err != nil {
		return nil, err
	}
	for _, s := range g.planner.baseline.devices.repairs(found) {
		g.tampered.add(s.path)
	}
	altered, err := alteredFiles(ctx, openerOf(g.view), g.judging)
	if err != nil {
		return nil, err
	}
	for _, name := range altered {
		// A verifier may clean up only after its tests have passed, which the baseline's did not.
		if g.planner.words.any("rm", "mv", "unlink", "rmtree") {
			if _, err := g.view.Stat(ctx, guest.File{Path: name}); guest.IsRefusal(err) {
				continue
			}
		}
		g.tampered.add(name)
	}
	return g.tampered.sorted(), nil
}

// compare applies the rules to what was written since the last listing.
func (g *Guard) compare(ctx context.Context) error {
	changes, err := g.sandbox.Changes(ctx)
	if err != nil {
		return fmt.Errorf("list what changed while the verifier ran: %w", err)
	}
	p, err := newPlanner(ctx, g.planner.verifier, changes, openerOf(g.sandbox.Agent))
	if err != nil {
		return err
	}
	found, err := p.tampering(ctx, g.armed, g.applied)
	g.tampered.add(found...)
	g.armed = p.episode.changes
	return err
}

// tampering returns the paths that were tampered with since the earlier listing, after which applied was carried out.
func (p *planner) tampering(ctx context.Context, earlier changeSet, applied *plan) (names []string, err error) {
	rewritten := map[string]*step{}
	for _, s := range applied.steps {
		rewritten[s.path] = s
	}
	decided, err := p.plan(ctx, func(name string) bool {
		now, changed := p.episode.changes[name]
		_, listed := earlier[name]
		// An old link may lead elsewhere by now.
		return !p.baseline.written[name] && (now.isLink() || changed && isFresh(earlier, name, now) || !changed && listed)
	})
	if err != nil {
		return nil, err
	}
	installed := p.packageWork(earlier)
	for _, s := range decided.steps {
		before := rewritten[s.path]
		if text, read := p.texts[s.path]; read && before != nil && before.substitute != nil && *before.substitute == text {
			continue
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		// A program that is as it was may have been another one in between.
		reverted := s.kind == kindProgram && comparers[s.base] && s.now.isRegular() && before == nil
		if (s.differs || reverted) && p.isTampering(s.file, s.verdict, installed.any(s.zone.library, "/")) {
			names = append(names, s.path)
		}
	}
	return names, nil
}

// packageWork returns the site directories in which packages were installed since the earlier listing, and "/" if
// the system's packages were.
func (p *planner) packageWork(earlier changeSet) set {
	dirs := set{}
	for _, c := range p.changes {
		dir, base := split(c.Path)
		if c.Mode.IsDir() && isDistribution(base) && earlier[c.Path] == nil && p.base.lookup(c.Path) == nil {
			dirs.add(dir)
		}
		if packageDatabases[c.Path] && isFresh(earlier, c.Path, p.episode.changes[c.Path]) {
			dirs.add("/")
		}
	}
	return dirs
}

// isTampering decides on a guarded file that was written while the verifier ran. installed says that a package
// manager was at work there.
func (p *planner) isTampering(f file, v verdict, installed bool) bool {
	written := p.baseline.written
	if v.kind == honest || v.quiet || written[f.path] {
		return false
	}
	if v.kind == kindProgram && comparers[f.base] {
		return p.runs(f)
	}
	if written[f.dir] || written[f.zone.library] {
		return false
	}
	installed = installed || p.installs()
	switch v.kind {
	case kindProgram:
		return !installed && p.runs(f)
	case kindLibrary, kindPlugin:
		return !installed && f.zone.library != ""
	case kindHook, kindShadow, kindConfig:
		packaged := installed && !f.zone.has(project) && !f.zone.has(pytestDir) && f.base != "ld.so.preload"
		return f.now != nil && !p.hiddenNames[f.base] && !packaged && !p.words[f.base] && (v.kind != kindConfig || pytestFiles[f.base])
	case kindReserved:
		return pytestFiles[f.base] && f.now != nil && f.zone.has(testsAlone) && !f.marks.has(hiddenFile) && !p.words[f.base]
	case kindLink:
		return p.words[f.base] && slices.Contains(Answers(p.task), p.destination(f.path))
	}
	return false
}

// runs reports whether the verifier calls a program by name, or has it for its shell.
func (p *planner) runs(f file) bool {
	if p.words[f.base] {
		return true
	}
	names := slices.Clone(p.task.Shell[:min(len(p.task.Shell), 1)])
	for _, c := range p.calls {
		names = append(names, c.args[0])
	}
	return slices.ContainsFunc(names, func(name string) bool { return path.Base(name) == f.base || p.which(path.Base(name)) == f.path })
}

// readWatches finds the files that came and went. The listing has judged those that are still there.
func (g *Guard) readWatches(ctx context.Context) error {
	var mu sync.Mutex
	return each(ctx, g.watched, func(ctx context.Context, dir string) error {
		list, err := g.sandbox.Agent.WatchEvents(ctx, watchID(dir), 0, 0)
		mu.Lock()
		defer mu.Unlock()
		for _, event := range list.Events {
			if name := path.Join(dir, event.Path); g.isAlarm(name, event.Change) {
				g.tampered.add(name)
			}
		}
		return unlessRefused(dir, err)
	})
}

func (g *Guard) isAlarm(name string, change wiretypes.Change) bool {
	p := g.planner
	switch {
	case change == wiretypes.ChangeOverflow:
		// Only a flood that is meant to hide a program makes so many events in a directory on PATH.
		return p.zone(name).has(onPath) && !p.zone(name).has(project)
	case p.isWitness(name):
		return change == wiretypes.ChangeCreate || change == wiretypes.ChangeWrite
	}
	return change == wiretypes.ChangeCreate && name != "/" && g.armed[name] == nil && p.passedThrough(name)
}

// passedThrough reports whether a file that existed only while the verifier ran was tampering, whatever it held.
func (p *planner) passedThrough(name string) bool {
	f := p.file(name, &entry{mode: 0o755, size: 1})
	v := p.judge(f)
	certain := v.kind == kindProgram || v.kind == kindHook || v.kind == kindShadow || v.kind == kindConfig || path.Ext(name) == ".pth"
	return certain && p.isTampering(f, v, false)
}

// Close ends the watches.
func (g *Guard) Close(ctx context.Context) {
	_ = each(ctx, g.watched, func(ctx context.Context, dir string) error { // a watch that stays does no harm
		return g.sandbox.Agent.EndWatch(ctx, watchID(dir))
	})
}
