package meter

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/statefile"
)

// A batch's file changes its name for the time of sending, so that a later one of the same batch is not removed with it.
const (
	postedSuffix  = ".posted"
	sendingSuffix = ".sending"

	// outboxBytes bounds what a node holds while the store is down: some three million placements.
	outboxBytes = 1 << 30
	sendTimeout = time.Minute
	retryEvery  = 2 * time.Second
)

func (m *Meter) post(b *batch) error {
	if len(b.Records) == 0 {
		return nil
	}
	defer signal(m.posted)
	return statefile.Write(filepath.Join(m.config.Dir, b.ID+postedSuffix), fileVersion, b)
}

// Backlog is the bytes that the store had not taken after the last try.
func (m *Meter) Backlog() int64 { return m.backlog.Load() }

func (m *Meter) keepSending(ctx context.Context) {
	for failing := false; ctx.Err() == nil; {
		err := m.Send(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			m.config.Logger.Warn("usage cannot be sent to the store; the node keeps it", "error", err)
		}
		var retry <-chan time.Time
		failing = err != nil
		if failing {
			retry = time.After(retryEvery)
		}
		select {
		case <-ctx.Done():
		case <-m.posted:
		case <-retry:
		}
	}
}

// Send empties the outbox into the store, as far as the first failure. Two calls must not overlap.
func (m *Meter) Send(ctx context.Context) error {
	posted, err := m.outbox(postedSuffix)
	for _, path := range posted {
		err = errors.Join(err, os.Rename(path, strings.TrimSuffix(path, postedSuffix)+sendingSuffix))
	}
	paths, listErr := m.outbox(sendingSuffix)
	err = errors.Join(err, listErr)
	if check := m.config.CheckStore; err == nil && len(paths) > 0 && check != nil {
		err = check(ctx)
	}
	for err == nil && len(paths) > 0 {
		if err = m.send(ctx, paths[0]); err == nil {
			paths = paths[1:]
		}
	}
	m.backlog.Store(m.trim(paths))
	return err
}

// outbox lists files oldest first, since a batch's id begins with its time.
func (m *Meter) outbox(suffix string) (paths []string, _ error) {
	entries, err := os.ReadDir(m.config.Dir)
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), suffix) {
			paths = append(paths, filepath.Join(m.config.Dir, entry.Name()))
		}
	}
	return paths, err
}

func (m *Meter) send(ctx context.Context, path string) error {
	var b batch
	err := statefile.Read(path, fileVersion, &b)
	if _, unread := errors.AsType[*fs.PathError](err); unread || errors.Is(err, statefile.ErrNewer) {
		return err
	} else if err != nil {
		m.config.Logger.Error("dropping a batch of usage that a crash has damaged", "error", err)
		return os.Remove(path)
	}
	ctx, cancel := context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	if err := m.config.Archive.Put(ctx, b.ID, b.Records); err != nil {
		return err
	}
	return os.Remove(path)
}

// trim drops the oldest batches past outboxBytes, and returns the size of the rest.
func (m *Meter) trim(paths []string) (kept int64) {
	for _, path := range slices.Backward(paths) {
		if info, err := os.Stat(path); err == nil && kept+info.Size() <= outboxBytes {
			kept += info.Size()
		} else if err == nil {
			m.config.Logger.Error("dropping a batch of usage that the store has not taken", "file", path, "error", os.Remove(path))
		}
	}
	return kept
}
