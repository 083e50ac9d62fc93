package gvisor

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// tarUpper returns a function that writes gVisor's tar of the writable layer.
func (r *runsc) tarUpper(ctx context.Context, b *gvisorSandbox) func(*os.File) error {
	return func(w *os.File) error {
		// The tar cannot go to stdout, where runsc also chats.
		cmd := r.command(ctx, b, "tar", "rootfs-upper", "--file=/proc/self/fd/3")
		cmd.ExtraFiles = []*os.File{w}
		return b.run(ctx, cmd)
	}
}

func (r *runsc) export(ctx context.Context, b *gvisorSandbox, layer *layerWriter) error {
	if r.exactExports {
		return throughPipe(ctx, r.tarUpper(ctx, b), layer.convert)
	}
	return r.exportFromOlder(ctx, b, layer)
}

// exportFromOlder serves the releases whose tar has no extended attributes, and so does not mark the
// directories that replaced a lower one. Such a directory hides all that the lower one holds, so asking the
// guest about one lower entry settles it.
func (r *runsc) exportFromOlder(ctx context.Context, b *gvisorSandbox, layer *layerWriter) error {
	takeBack, err := b.lendMemory()
	if err != nil {
		return err
	}
	defer takeBack()
	lower := newLowerEntries(layer.root)
	err = throughPipe(ctx, r.tarUpper(ctx, b), func(upper io.Reader) error {
		return eachEntry(upper, func(header *tar.Header, body io.Reader) error {
			if name := path.Clean("/" + header.Name); name != "/" && !layer.omits(name) {
				if err := lower.note(name, header.Typeflag == tar.TypeDir); err != nil {
					return err
				}
			} else {
				delete(lower.untouched[path.Dir(name)], path.Base(name))
			}
			return layer.add(header, body)
		})
	})
	if err != nil {
		return err
	}
	hidden, err := r.hiddenDirs(ctx, b, lower)
	for _, dir := range hidden { // The marks come last, as OCI allows.
		err = errors.Join(err, layer.mark(dir, opaqueName))
	}
	return err
}

// hiddenDirs returns, sorted, the directories whose lower entries the guest does not see.
func (r *runsc) hiddenDirs(ctx context.Context, b *gvisorSandbox, lower lowerEntries) (dirs []string, err error) {
	probes := lower.oneOfEach()
	if len(probes) == 0 {
		return nil, nil
	}
	answers, err := r.ask(ctx, b, probes)
	for i, answer := range answers {
		if answer == missing {
			dirs = append(dirs, path.Dir(probes[i]))
		}
	}
	return dirs, err
}

// lowerEntries has, for each directory that is in both layers, the lower entries that the upper lacks.
type lowerEntries struct {
	// root is the read-only root on the host.
	root      string
	untouched map[string]map[string]bool
}

func newLowerEntries(root string) lowerEntries {
	return lowerEntries{root: root, untouched: map[string]map[string]bool{"/": nil}}
}

// note takes an entry of the upper layer. It goes only through real directories, so it never follows one
// of the image's links on the host.
func (l lowerEntries) note(name string, isDir bool) error {
	siblings, inBoth := l.untouched[path.Dir(name)]
	delete(siblings, path.Base(name))
	if !inBoth || !isDir {
		return nil
	}
	dir := filepath.Join(l.root, name)
	info, err := os.Lstat(dir)
	if errors.Is(err, os.ErrNotExist) || err == nil && !info.IsDir() {
		return nil
	}
	entries, err := os.ReadDir(dir)
	l.untouched[name] = make(map[string]bool, len(entries))
	for _, entry := range entries {
		l.untouched[name][entry.Name()] = true
	}
	return err
}

func (l lowerEntries) oneOfEach() (paths []string) {
	for _, dir := range slices.Sorted(maps.Keys(l.untouched)) {
		for base := range l.untouched[dir] {
			paths = append(paths, path.Join(dir, base))
			break
		}
	}
	return paths
}

// lendMemory raises the host's limit for an export, in which the sentry holds each file whole and may
// not yet have collected the one before. What it has not freed by the end stays lent.
func (b *gvisorSandbox) lendMemory() (takeBack func(), err error) {
	group, limit, loan := b.record.Cgroup, hostMemory(b.record.Shape), 2*int64(b.record.Shape.DiskMB)<<20
	before, err := group.Memory()
	if err != nil {
		return nil, err
	}
	return func() {
		after, err := group.Memory()
		if err == nil {
			err = group.SetMemory(max(limit+min(max(after-before, 0), loan), after))
		}
		if err != nil && b.alive() == nil {
			b.log.Warn("cannot lower the memory limit after a diff", "error", err)
		}
	}, group.SetMemory(limit + loan)
}

// missing is one of the answers of agent.Exists.
const missing = '0'

// ask gets the guest's answer on each of the paths. A second agent answers, which is run from the
// host's copy because the guest may have removed its own.
func (r *runsc) ask(ctx context.Context, b *gvisorSandbox, paths []string) ([]byte, error) {
	agent, err := os.Open(filepath.Join(b.runtime.roots.agentLayer, agentPath))
	if err != nil {
		return nil, err
	}
	defer func() { _ = agent.Close() }()
	cmd := r.command(ctx, b, "exec", "--exec-fd=3", "--cwd=/")
	cmd.Args = append(cmd.Args, agentPath, "--exists")
	cmd.ExtraFiles = []*os.File{agent}
	cmd.Stdin = strings.NewReader(strings.Join(paths, "\x00") + "\x00")
	answers := &boundedBuffer{room: len(paths)}
	cmd.Stdout = answers
	// The guest could keep the pipes open for ever.
	cmd.WaitDelay = controlLimit
	if err := b.run(ctx, cmd); err != nil {
		return nil, fmt.Errorf("look at the changed files: %w", err)
	}
	if answers.room > 0 {
		return nil, errors.New("look at the changed files: the guest gave a malformed answer")
	}
	return answers.data, nil
}

type boundedBuffer struct {
	data []byte
	room int
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if len(p) > b.room {
		return 0, errors.New("the guest wrote more than it was asked for")
	}
	b.data, b.room = append(b.data, p...), b.room-len(p)
	return len(p), nil
}
