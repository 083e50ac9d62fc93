// Package grading judges a sandbox by a task's verifier, in a way that the episode can neither forge nor dodge.
//
// A Baseline is made once for each task, by running the verifier in a sandbox that no step has touched. Each
// Grade then compares an episode with it:
//
//	guard     puts the baseline's tools, start-up hooks and test configuration back
//	witness   reports which tests ran
//	reward    reads only the reward files that this verifier uses
//	broken    tells a verifier that can never work from one that the episode has failed
//
// The package works on the sandboxes that it is given. Making them, and blaming their faults, is the driver's job.
package grading

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/grading/guard"
	"github.com/paddock-rl/paddock/internal/guest"
)

const (
	// largestSource is the largest hidden file that is read for the names that it mentions, and
	// sourceBytes bounds all of those together.
	largestSource = 256 << 10
	sourceBytes   = 4 << 20
	// maxArchived bounds the entries of a request's archives.
	maxArchived = 100_000
)

// Task is a valid request, with the template's defaults filled in and its paths absolute.
type Task struct {
	request api.GradeRequest
	// command is the verifier, or the program under test if there are cases. It has no ID.
	command guest.Command
	guarded guard.Task
}

// NewTask takes the request's verify or run as a command of the lease, with PATH among its variables. Its error is an *api.Error.
func NewTask(request api.GradeRequest, command guest.Command) (*Task, error) {
	t := &Task{request: request, command: command}
	t.guarded = guard.Task{Cwd: command.Dir, Shell: command.Shell, Env: command.Env, Verify: command.Script, Hidden: map[string]string{}}
	for _, entry := range command.Env {
		if dirs, ok := strings.CutPrefix(entry, "PATH="); ok {
			t.guarded.Path = strings.Split(dirs, ":")
		}
	}
	for _, name := range request.MayChange {
		t.guarded.MayChange = append(t.guarded.MayChange, t.resolve(name))
	}
	reader := archiveReader{hidden: t.guarded.Hidden, bytesLeft: api.MaxTestBytes, textLeft: sourceBytes}
	for i, archive := range request.VerifyArchives {
		dir := t.resolve(archive.Path)
		t.guarded.ArchiveDirs = append(t.guarded.ArchiveDirs, dir)
		if err := reader.read(dir, archive.TarGz); err != nil {
			return nil, api.Errorf(api.CodeInvalid, "verify_archives[%d]: %v", i, err)
		}
	}
	for name, content := range request.VerifyFiles {
		t.guarded.Hidden[t.resolve(name)] = sourceText(content)
	}
	text := []string{command.Script}
	for _, name := range t.hidden() {
		text = append(text, t.guarded.Hidden[name])
	}
	t.guarded.Text = strings.Join(text, "\n")
	return t, nil
}

func (t *Task) resolve(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(t.command.Dir, name)
}

// hidden returns the paths of the hidden files, in order.
func (t *Task) hidden() []string { return slices.Sorted(maps.Keys(t.guarded.Hidden)) }

// trustsEpisode reports whether may_change lifts the whole guard.
func (t *Task) trustsEpisode() bool { return slices.Contains(t.guarded.MayChange, "/") }

func (t *Task) hasCases() bool { return len(t.request.Cases) > 0 }

// sourceText returns content unless it is large or binary, and so no program's source.
func sourceText(content string) string {
	if len(content) > largestSource || !utf8.ValidString(content) {
		return ""
	}
	return content
}

// archiveReader checks archives, so that a bad one is never blamed on a sandbox, and notes their files in hidden.
type archiveReader struct {
	hidden              map[string]string
	bytesLeft, textLeft int64
	entries             int
}

func (r *archiveReader) read(dir string, compressed []byte) error {
	unpacked, err := gzip.NewReader(bytes.NewReader(compressed))
	if err != nil {
		return fmt.Errorf("tar_gz is not compressed with gzip: %w", err)
	}
	limited := &io.LimitedReader{R: unpacked, N: r.bytesLeft + 1}
	err = r.readEntries(dir, tar.NewReader(limited))
	if err == nil {
		_, err = io.Copy(io.Discard, limited) // gzip checks its sum at the end
	}
	r.bytesLeft = limited.N - 1
	if r.bytesLeft < 0 {
		return fmt.Errorf("the archives unpack to more than %d MiB; put large data in the template", api.MaxTestBytes>>20)
	}
	return err
}

func (r *archiveReader) readEntries(dir string, archive *tar.Reader) error {
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("tar_gz is not a whole tar: %w", err)
		}
		r.entries++
		switch {
		case r.entries > maxArchived:
			return fmt.Errorf("the archives have more than %d entries; put large data in the template", maxArchived)
		case !filepath.IsLocal(header.Name):
			return fmt.Errorf("the entry %.200q leads outside %s", header.Name, dir)
		case header.Typeflag != tar.TypeReg && header.Typeflag != tar.TypeLink:
			continue
		}
		var content []byte
		if header.Size <= min(largestSource, r.textLeft) {
			if content, err = io.ReadAll(archive); err != nil {
				return fmt.Errorf("tar_gz ends in the middle of %.200q: %w", header.Name, err)
			}
		}
		text := sourceText(string(content))
		r.hidden[path.Join(dir, header.Name)] = text
		r.textLeft -= int64(len(text))
	}
}
