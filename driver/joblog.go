package driver

import (
	"errors"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/tasklog"
	"github.com/paddock-rl/paddock/internal/guest"
)

// logs are a job's two streams.
type logs struct{ stdout, stderr *tasklog.Log }

func openLogs(spec TaskSpec) (l logs, err error) {
	if l.stdout, err = tasklog.Open(spec.AllocDir, spec.Name, "stdout"); err != nil {
		return logs{}, err
	}
	if l.stderr, err = tasklog.Open(spec.AllocDir, spec.Name, "stderr"); err != nil {
		return logs{}, errors.Join(err, l.stdout.Close())
	}
	return l, nil
}

func (l logs) size() api.Offsets {
	return api.Offsets{Stdout: l.stdout.Size(), Stderr: l.stderr.Size()}
}

// write drops what a full disk will not take: that is no reason to end the task.
func (l logs) write(c guest.Chunk) error {
	stream := l.stdout
	if c.Stderr {
		stream = l.stderr
	}
	_, _ = stream.Write(c.Data)
	return nil
}

func (l logs) close() {
	_, _ = l.stdout.Close(), l.stderr.Close() // nothing is buffered
}
