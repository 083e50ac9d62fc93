package trajectory

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
)

const (
	// DefaultPlacementBytes is the most that is kept of a placement, unless the node's config says otherwise.
	DefaultPlacementBytes = 32 << 20

	// spoolBytes bounds what a node holds while the store is down, and spareDiskBytes is what it leaves to sandboxes.
	spoolBytes     = 4 << 30
	spareDiskBytes = 256 << 20
	sendsAtOnce    = 8
	sendTimeout    = 2 * time.Minute
	retryEvery     = time.Second
)

var spoolName = regexp.MustCompile(`^(.+)\.([a-z0-9]+)\.([0-9]+)\.jsonl$`)

// SpoolConfig says where a Spool lies, and where it sends to.
type SpoolConfig struct {
	Dir     string
	Archive Archive
	Logger  hclog.Logger
	// CheckStore, if set, returns an error while the store is not the cluster's, where nobody would find a placement.
	CheckStore func(context.Context) error
	// PlacementBytes is DefaultPlacementBytes if zero.
	PlacementBytes int64
	// SendEvery is how often the log of a running lease is sent, 30 s by default. A lost node loses at most that much.
	SendEvery time.Duration
}

// Spool is a node's records on their way to the store. It is safe for concurrent use, and a nil one records nothing.
type Spool struct {
	config         SpoolConfig
	wakeUp         chan struct{}
	bytes, dropped atomic.Int64

	mu   sync.Mutex
	logs map[placement]*Log
}

// OpenSpool takes over what an earlier driver left. Those placements are over, unless Log names them before Run.
func OpenSpool(config SpoolConfig) (*Spool, error) {
	config.PlacementBytes, config.SendEvery = cmp.Or(config.PlacementBytes, DefaultPlacementBytes), cmp.Or(config.SendEvery, 30*time.Second)
	s := &Spool{config: config, wakeUp: make(chan struct{}, 1), logs: map[placement]*Log{}}
	if err := os.MkdirAll(config.Dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(config.Dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		parts := spoolName.FindStringSubmatch(entry.Name())
		if parts == nil {
			continue
		}
		l := &Log{spool: s, closed: true}
		l.tenant, _ = url.PathUnescape(parts[1]) // a name that the spool did not write then fails to open
		l.epoch, _ = strconv.ParseUint(parts[3], 10, 64)
		l.lease = parts[2]
		if err := l.recover(); err != nil {
			config.Logger.Error("a trajectory on the node cannot be read", "file", entry.Name(), "error", err)
			continue
		}
		s.logs[l.placement] = l
		s.bytes.Add(l.size)
	}
	return s, nil
}

func (l *Log) path() string {
	return filepath.Join(l.spool.config.Dir, fmt.Sprintf("%s.%s.%d%s", url.PathEscape(l.tenant), l.lease, l.epoch, suffix))
}

// Log returns the log of a placement, new or as an earlier driver left it. The caller must close it.
func (s *Spool) Log(tenant, lease string, epoch uint64) *Log {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	name := placement{tenant, lease, epoch}
	l := s.logs[name]
	if l == nil {
		l = &Log{placement: name, spool: s}
		s.logs[name] = l
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed, l.sentAt = false, time.Now()
	return l
}

func (s *Spool) hasRoom(placementBytes, more int64) bool {
	var disk syscall.Statfs_t
	return placementBytes+more <= s.config.PlacementBytes && s.bytes.Load()+more <= spoolBytes &&
		syscall.Statfs(s.config.Dir, &disk) == nil && int64(disk.Bavail)*disk.Bsize-more >= spareDiskBytes
}

// Dropped counts the records that this process has not kept.
func (s *Spool) Dropped() int64 {
	if s == nil {
		return 0
	}
	return s.dropped.Load()
}

// Bytes is how much the node holds.
func (s *Spool) Bytes() int64 {
	if s == nil {
		return 0
	}
	return s.bytes.Load()
}

// Unsent returns the placements of a lease that the node holds, by epoch.
func (s *Spool) Unsent(tenant, lease string) (map[uint64]string, error) {
	placements := map[uint64]string{}
	for _, l := range s.all() {
		if l.tenant != tenant || l.lease != lease {
			continue
		}
		if lines, err := l.lines(); err != nil {
			return nil, err
		} else if lines != "" {
			placements[l.epoch] = lines
		}
	}
	return placements, nil
}

func (s *Spool) all() []*Log {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.logs))
}

// Run sends placements to the store until ctx is done.
func (s *Spool) Run(ctx context.Context) {
	if s == nil {
		return
	}
	for failing := false; ctx.Err() == nil; {
		err := s.sendDue(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			s.config.Logger.Warn("trajectories cannot be sent to the store; the node keeps them", "error", err)
		}
		wakeUp, wait := s.wakeUp, s.config.SendEvery/4
		failing = err != nil
		if failing {
			wakeUp, wait = nil, retryEvery
		}
		select {
		case <-ctx.Done():
		case <-wakeUp:
		case <-time.After(wait):
		}
	}
}

// Close lets go of the files, for the next driver. Run must have returned.
func (s *Spool) Close() {
	for _, l := range s.all() {
		l.Close()
	}
}

// sendDue gives up at the first failure, since the rest would most likely fail too.
func (s *Spool) sendDue(ctx context.Context) error {
	sends, ctx := errgroup.WithContext(ctx)
	sends.SetLimit(sendsAtOnce)
	for _, l := range s.all() {
		l.mu.Lock()
		size, unsent := l.size, l.size > l.sent
		due := l.closed || unsent && time.Since(l.sentAt) >= s.config.SendEvery
		l.mu.Unlock()
		if !due || ctx.Err() != nil {
			continue
		}
		sends.Go(func() error {
			if unsent {
				if err := s.send(ctx, l, size); err != nil {
					return err
				}
			}
			return s.noteSent(l, size)
		})
	}
	return sends.Wait()
}

func (s *Spool) send(ctx context.Context, l *Log, size int64) error {
	if check := s.config.CheckStore; check != nil {
		if err := check(ctx); err != nil {
			return err
		}
	}
	file, err := os.Open(l.path())
	if err == nil {
		defer file.Close()
		ctx, cancel := context.WithTimeout(ctx, sendTimeout)
		defer cancel()
		err = s.config.Archive.put(ctx, l.tenant, l.lease, placementName(l.lease, l.epoch), io.LimitReader(file, size))
	}
	if file == nil && errors.Is(err, fs.ErrNotExist) || errors.Is(err, ErrNotFound) { // no later try could do better
		s.config.Logger.Error("a trajectory is lost", "lease", l.lease, "error", err)
		s.dropped.Add(1)
		return nil
	}
	return err
}

// noteSent forgets a placement that is over and whole in the store.
func (s *Spool) noteSent(l *Log, size int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sent, l.sentAt = size, time.Now()
	if !l.closed || l.size > size {
		return nil
	}
	if err := os.Remove(l.path()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	delete(s.logs, l.placement)
	s.bytes.Add(-size)
	return nil
}

// Log is the records of one placement. It is safe for concurrent use, and a nil one records nothing.
type Log struct {
	placement
	spool *Spool

	mu   sync.Mutex
	file *os.File // nil until the first record, and once closed
	// size ends with a whole line. sent is how much of that the store has.
	size, sent int64
	sentAt     time.Time
	seq        int
	dropped    int
	closed     bool
}

// placement names a Log.
type placement struct {
	tenant, lease string
	epoch         uint64
}

// recover cuts off a line that a crash has torn, and goes on from the last whole one.
func (l *Log) recover() error {
	data, err := os.ReadFile(l.path())
	if err != nil {
		return err
	}
	data = data[:bytes.LastIndexByte(data, '\n')+1]
	var last struct{ Seq int }
	_ = json.Unmarshal(data[bytes.LastIndexByte(bytes.TrimSuffix(data, []byte("\n")), '\n')+1:], &last) // there may be none
	l.size, l.seq = int64(len(data)), last.Seq
	return os.Truncate(l.path(), l.size)
}

// Add appends a record to a file on the node, and never waits for the store. A record that there is no
// room for is dropped, and the next one that is kept says so.
func (l *Log) Add(record api.Record) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.seq++
	record.Version, record.Tenant, record.Lease, record.Epoch = api.TrajectoryVersion, l.tenant, l.lease, l.epoch
	record.Seq, record.At, record.Dropped = l.seq, time.Now().UTC(), l.dropped
	// A placement has one of each of these, so they are kept even when there is no room.
	vital := record.Kind == api.KindStart || record.State != nil && record.State.State != api.StateFailed
	line := encode(record)
	if l.closed || !vital && !l.spool.hasRoom(l.size, int64(len(line))) || l.write(line) != nil {
		l.dropped++
		l.spool.dropped.Add(1)
		return
	}
	l.dropped = 0
}

func (l *Log) write(line []byte) (err error) {
	if l.file == nil {
		if l.file, err = os.OpenFile(l.path(), os.O_WRONLY|os.O_CREATE, 0o600); err != nil {
			return err
		}
	}
	if _, err := l.file.WriteAt(line, l.size); err != nil {
		return errors.Join(err, l.file.Truncate(l.size))
	}
	l.size += int64(len(line))
	l.spool.bytes.Add(int64(len(line)))
	return nil
}

// Close says that the placement is over, so that the node can send it and forget it.
func (l *Log) Close() {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	if l.file != nil {
		_ = l.file.Close() // every write has reported its own error
		l.file = nil
	}
	select {
	case l.spool.wakeUp <- struct{}{}:
	default:
	}
}

// lines returns "" once the node has dropped the placement.
func (l *Log) lines() (string, error) {
	l.mu.Lock()
	size := l.size
	l.mu.Unlock()
	data, err := os.ReadFile(l.path())
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(data[:min(int64(len(data)), size)]), err
}
