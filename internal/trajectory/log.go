package trajectory

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
)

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
