package agent

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// directoryOf returns the path of a file that must be a directory, or a link to one.
func directoryOf(f guest.FileArgs) (string, error) {
	path, err := pathOf(f)
	if err != nil {
		return "", err
	}
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return "", refuse(guest.KindInvalid, "%s is not a directory", path)
	}
	return path, err
}

// listing is the answer to OpList while it is being sent.
type listing struct {
	describer
	req          *request
	count, bytes int
}

func (*agent) list(req *request, l guest.ListArgs) error {
	dir, err := directoryOf(l.FileArgs)
	if err != nil {
		return err
	}
	if err := (&listing{describer: newDescriber(), req: req}).send(dir, l.Depth); err != nil {
		return err
	}
	req.Put(wire.TypeEnd, nil)
	return nil
}

func (l *listing) send(dir string, depth int) error {
	tooLarge := refuse(guest.KindTooLarge, "the listing has more than %d entries or %d MiB; lower the depth, or run find",
		guest.MaxListed, guest.MaxListBytes>>20)
	names, err := namesIn(dir, guest.MaxListed-l.count)
	if err != nil {
		return err
	} else if len(names) > guest.MaxListed-l.count {
		return tooLarge
	}
	for _, name := range names {
		info, err := l.describe(strings.TrimRight(dir, "/") + "/" + name)
		if vanished(err) {
			continue
		} else if err != nil {
			return err
		}
		text, _ := json.Marshal(info) // strings and numbers
		l.count++
		l.bytes += len(text)
		if l.count > guest.MaxListed || l.bytes > guest.MaxListBytes {
			return tooLarge
		}
		l.req.Put(wire.TypeValue, text)
		if err := l.req.Spill(); err != nil {
			return err
		}
		if info.Type == wiretypes.FileDirectory && depth > 1 {
			if err := l.send(info.Path, depth-1); err != nil && !vanished(err) {
				return err
			}
		}
	}
	return nil
}

// vanished reports whether a file went away since its directory was read.
func vanished(err error) bool {
	return err != nil && (kindOf(err) == guest.KindNotFound || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ESRCH))
}

// namesIn returns a directory's names in order, and stops reading once it has more than limit.
func namesIn(dir string, limit int) ([]string, error) {
	// O_DIRECTORY keeps a FIFO that has taken the directory's place from blocking the call.
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	names, err := f.Readdirnames(limit + 1)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	slices.Sort(names)
	return names, err
}
