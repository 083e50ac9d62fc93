package guard

import (
	"context"
	"io/fs"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// streamLinks are the links by which a shell passes pipes to a program, as in `diff <(./solve) expected`.
var streamLinks = map[string]string{"/dev/fd": "/proc/self/fd", "/dev/stdin": "/proc/self/fd/0"}

var plainDevices = setOf("/dev/null /dev/zero /dev/full /dev/tty /dev/random /dev/urandom")

// devices says for each name in /dev where it leads, which is "" unless it is a link. The runtime does not list
// the changes there, though root can make them.
type devices map[string]string

func listDevices(ctx context.Context, agent *guest.Client) (devices, error) {
	list, err := agent.List(ctx, guest.File{Path: "/dev"}, 1)
	found := devices{}
	for _, info := range list {
		if _, stream := streamLinks[info.Path]; stream || plainDevices[info.Path] {
			found[info.Path] = ""
			if info.Type == wiretypes.FileSymlink {
				// The agent follows /dev/stdin to its own, which is the /dev/null that it found at its start.
				found[info.Path] = strings.TrimSuffix(info.Target, " (deleted)")
			}
		}
	}
	return found, unlessRefused("/dev", err)
}

// repairs returns the steps that take out what the episode put in the place of a device or of one of streamLinks.
func (was devices) repairs(now devices) (steps []*step) {
	for name, target := range now {
		original, known := was[name]
		if !known || target == original {
			continue
		}
		// What is there now may be a directory, and is removed as one.
		s := &step{file: file{path: name, now: &entry{mode: fs.ModeDir}}, verdict: verdict{kind: kindLink}, differs: true}
		if link := streamLinks[name]; link != "" {
			s.was = &entry{mode: fs.ModeSymlink | 0o777, target: link}
		}
		steps = append(steps, s)
	}
	return steps
}
