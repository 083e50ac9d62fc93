package guard

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/grading/witness"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Bounds on the contents that a Baseline keeps. A test whose content is not kept is not guarded.
const (
	maxKeptFiles     = 2_000
	maxKeptFileBytes = 1 << 20
	maxKeptBytes     = 16 << 20
)

// Baseline is what the guard knows about a task from a sandbox in which no step ran. It is safe for concurrent use
// after Learn, and also works without Learn.
type Baseline struct {
	// start has the sandbox's changes before its verifier ran. kept has the sorted paths of those with a content.
	start   changeSet
	kept    []string
	devices devices

	// These are found by Record, in the template and in start.
	scripts    string
	chains     []string
	pythons    []installation
	importDirs []string
	moduleDirs []string
	plugins    set // the entry points for pytest, and their top-level modules

	// These are found by Learn. installed has the Python packages that the verifier installs for itself, and
	// written the paths and directories in which it changes what is guarded. copies has the tests that it puts in place.
	imports   set
	nodeTools set
	testFiles []string
	copies    []string
	installed set
	written   set
}

// Record starts a Baseline in a sandbox that has the task's files, before its verifier runs.
func Record(ctx context.Context, sb Sandbox, task Task) (*Baseline, error) {
	changes, err := sb.Changes(ctx)
	if err != nil {
		return nil, fmt.Errorf("list the baseline's changes: %w", err)
	}
	b := &Baseline{start: newChangeSet(changes), kept: worthKeeping(changes, task)}
	err = each(ctx, b.kept, func(ctx context.Context, name string) error { return fetch(ctx, sb.Agent, name, b.start[name]) })
	if err != nil {
		return nil, err
	}
	if b.devices, err = listDevices(ctx, sb.Agent); err != nil {
		return nil, err
	}
	return b, b.survey(sb.Layers, task)
}

// worthKeeping returns the files that a rule may have to put back. All else that a task writes is its subject.
func worthKeeping(changes []sandbox.Change, task Task) (names []string) {
	testDirs, room := TestDirs(task), int64(maxKeptBytes)
	for _, c := range changes {
		if c.Deleted || !c.Mode.IsRegular() || c.Size > min(room, maxKeptFileBytes) || len(names) == maxKeptFiles {
			continue
		}
		_, hidden := task.Hidden[c.Path]
		installed := strings.Contains(c.Path, "/node_modules/") || strings.Contains(c.Path, "-packages/")
		if hidden || concernsTests(c.Path) && !installed || slices.ContainsFunc(testDirs, func(dir string) bool { return within(c.Path, dir) }) {
			names = append(names, c.Path)
			room -= c.Size
		}
	}
	slices.Sort(names)
	return names
}

// fetch makes e restorable, unless the file has changed since it was listed.
func fetch(ctx context.Context, agent *guest.Client, name string, e *entry) error {
	const headerRoom = 64 << 10
	body, err := agent.ReadArchive(ctx, guest.File{Path: name}, e.size+headerRoom)
	if err != nil {
		return unlessRefused(name, err)
	}
	defer body.Close()
	packed, err := io.ReadAll(body)
	if err != nil {
		return unlessRefused(name, err)
	}
	archive := tar.NewReader(bytes.NewReader(packed))
	header, err := archive.Next()
	if err != nil || header.Typeflag != tar.TypeReg || header.Size != e.size {
		return nil
	}
	content := make([]byte, e.size)
	if _, err := io.ReadFull(archive, content); err == nil {
		e.content, e.uid, e.gid, e.modified = content, header.Uid, header.Gid, header.ModTime
	}
	return nil
}

// survey works out what depends only on the template and the task.
func (b *Baseline) survey(layers []string, task Task) error {
	b.scripts = newVerifier(b, layers, task).calledScripts()
	v := newVerifier(b, layers, task)
	b.chains = v.chains()
	b.pythons = v.installations()
	b.moduleDirs = v.moduleDirs()
	b.plugins = set{}
	v.surveySites(b)
	if err := v.base.template.err; err != nil {
		return fmt.Errorf("read the template: %w", err)
	}
	return nil
}

// Learn completes a Baseline after its verifier has run. The agent of sb must have the verifier's view.
func (b *Baseline) Learn(ctx context.Context, sb Sandbox, task Task, report witness.Report) error {
	changes, err := sb.Changes(ctx)
	if err != nil {
		return fmt.Errorf("list what the baseline's verifier changed: %w", err)
	}
	return b.learn(ctx, sb.Layers, task, report, changes, openerOf(sb.Agent))
}

func (b *Baseline) learn(ctx context.Context, layers []string, task Task, report witness.Report, changes []sandbox.Change, open opener) error {
	b.adopt(report, newTree(newTemplate(layers), b.start))
	v := newVerifier(b, layers, task)
	p, err := newPlanner(ctx, v, changes, open)
	if err != nil {
		return err
	}
	installed, written := set{}, set{}
	for _, c := range changes {
		f := p.file(c.Path, p.episode.changes[c.Path])
		if !isFresh(b.start, c.Path, f.now) || f.now.isDir() || isBytecode(f) || f.base == witness.PthName {
			continue
		}
		if p.isCopy(f) {
			b.copies = append(b.copies, f.path)
		}
		if f.zone.library != "" {
			top, _, _ := strings.Cut(c.Path[len(f.zone.library)+1:], "/")
			installed.add(stem(top), distributionName(top))
			written.add(f.zone.library)
		} else if v := p.judge(f); v.kind != honest && !f.marks.has(hiddenFile) {
			written.add(f.path, f.dir)
		}
	}
	altered, err := alteredFiles(ctx, open, v.judgingFiles())
	if err != nil {
		return err
	}
	written.add(altered...)
	b.installed, b.written = installed, written
	return p.failure(ctx)
}

// isCopy reports whether a file that the baseline's verifier wrote is one of its tests, in a new place.
func (p *planner) isCopy(f file) bool {
	if f.was != nil || !f.now.isRegular() || f.marks.has(hiddenFile) || !isTestName(f.base) && !pytestFiles[f.base] {
		return false
	}
	return f.marks.has(runnerFile) || p.hiddenNames[f.base]
}

// adopt takes over what the witnesses saw.
func (b *Baseline) adopt(report witness.Report, base *tree) {
	b.imports, b.nodeTools = set{}, set{}
	b.imports.add(report.Imports...)
	for _, name := range report.Tools {
		if tool := nodePackage(name); tool != "" {
			b.nodeTools.add(tool)
		} else if _, rest, ok := strings.Cut(name, "-packages/"); ok {
			top, _, _ := strings.Cut(rest, "/")
			b.imports.add(stem(top))
		}
	}
	for _, name := range report.TestFiles {
		if path.IsAbs(name) {
			b.testFiles = append(b.testFiles, base.place(name))
		}
	}
}

// Size returns roughly how much memory b takes, in bytes.
func (b *Baseline) Size() int {
	const perEntry, perName = 200, 100
	size := len(b.scripts)
	for name, e := range b.start {
		size += perEntry + len(name)
		if e != nil {
			size += len(e.content)
		}
	}
	names := len(b.chains) + len(b.imports) + len(b.nodeTools) + len(b.testFiles) + len(b.copies) + len(b.installed) + len(b.written)
	return size + perName*names
}
