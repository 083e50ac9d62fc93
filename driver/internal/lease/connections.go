package lease

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/egress"
)

// A lease's connections are lines of JSON in two files. When the newer is full it replaces the older,
// so a lease keeps its latest 4,000 or so, whatever its guest does.
const (
	connectionsFile  = "connections.jsonl"
	connectionsBytes = 1 << 20
)

type connectionLine struct {
	Version int `json:"version"`
	// Dropped marks the first line of a file whose making dropped older records.
	Dropped    bool           `json:"dropped,omitempty"`
	Connection api.Connection `json:"connection"`
}

func (l *Lease) recordConnection(r egress.Record) {
	l.host.Metrics.Connected(r)
	line := connectionLine{Version: recordVersion, Connection: api.Connection{
		Lease: l.ID, Host: r.Host, Port: r.Port, Address: r.Address, Verdict: string(r.Verdict), Reason: r.Reason,
		BytesSent: r.BytesSent, BytesReceived: r.BytesReceived, StartedAt: r.StartedAt.UTC(), EndedAt: r.EndedAt.UTC(),
		Secrets: r.Secrets, Omitted: r.Omitted,
	}}
	l.Record(api.Record{Kind: api.KindConnection, Connection: &line.Connection})
	l.recording.Lock()
	defer l.recording.Unlock()
	if err := appendConnection(filepath.Join(l.dir(), connectionsFile), line); err != nil {
		l.log.Error("a connection was not recorded", "error", err)
	}
}

func appendConnection(path string, line connectionLine) error {
	if info, err := os.Stat(path); err == nil && info.Size() > connectionsBytes {
		_, err := os.Stat(path + ".old")
		line.Dropped = err == nil
		if err := os.Rename(path, path+".old"); err != nil {
			return err
		}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(file).Encode(line), file.Close())
}

// Connections returns the records of the lease's connections, those before a reset included.
func (l *Lease) Connections() (api.ConnectionList, error) {
	list := api.ConnectionList{Connections: []api.Connection{}}
	end, err := l.begin()
	if err != nil {
		return list, err
	}
	defer end()
	l.recording.Lock()
	defer l.recording.Unlock()
	for _, name := range []string{connectionsFile + ".old", connectionsFile} {
		data, err := os.ReadFile(filepath.Join(l.dir(), name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return list, err
		}
		for text := range bytes.Lines(data) {
			var line connectionLine
			if json.Unmarshal(text, &line) != nil { // torn by a full disk
				list.Truncated = true
				continue
			}
			list.Connections, list.Truncated = append(list.Connections, line.Connection), list.Truncated || line.Dropped
		}
	}
	return list, nil
}
