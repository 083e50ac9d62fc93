package meter

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/statefile"
)

// fileVersion is that of the journal and of the outbox's files.
const fileVersion = 1

// header is the journal's first line. Each line after it is an entry, and the last one of a subject counts.
type header struct {
	Version int       `json:"version"`
	Batch   string    `json:"batch"`
	Hour    time.Time `json:"hour"`
}

func (m *Meter) journalPath() string { return filepath.Join(m.config.Dir, "journal.jsonl") }

// readJournal passes over what a crash has torn.
func (m *Meter) readJournal() error {
	data, err := os.ReadFile(m.journalPath())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	first, rest, _ := bytes.Cut(data, []byte("\n"))
	var found header
	if err := json.Unmarshal(first, &found); found.Version > fileVersion {
		return fmt.Errorf("%s has version %d: %w", m.journalPath(), found.Version, statefile.ErrNewer)
	} else if err != nil || found.Batch == "" {
		m.config.Logger.Warn("dropping a journal of usage that cannot be read", "error", err)
		return nil
	}
	m.open = found
	for line := range bytes.Lines(rest) {
		var e entry
		if json.Unmarshal(line, &e) == nil && e.Tenant != "" {
			m.addLocked(e.Subject).entry = e
		}
	}
	// What Resume books must not go to an hour that is long over, and the accounts must remain for it.
	if m.hourIsOverLocked() {
		for _, a := range m.accounts {
			a.held = true
		}
		m.sealed = m.sealLocked()
		for _, a := range m.accounts {
			a.held = false
		}
	}
	return nil
}

func appendLines[T any](text []byte, values ...T) []byte {
	for _, value := range values {
		line, _ := json.Marshal(value) // text and finite numbers
		text = append(append(text, line...), '\n')
	}
	return text
}

func (m *Meter) writeJournal(open header, entries []entry) error {
	if err := os.WriteFile(m.journalPath()+".tmp", appendLines(appendLines(nil, open), entries...), 0o600); err != nil {
		return err
	}
	return os.Rename(m.journalPath()+".tmp", m.journalPath())
}

// Note appends the placements that have begun, swapped a sandbox or ended to the journal. If it cannot, the next Flush makes up for that.
func (m *Meter) Note() {
	m.writing.Lock()
	defer m.writing.Unlock()
	m.mu.Lock()
	entries := make([]entry, 0, len(m.dirty))
	for a := range m.dirty {
		entries = append(entries, a.entry)
	}
	clear(m.dirty)
	m.mu.Unlock()
	if m.broken || len(entries) == 0 {
		return
	}
	file, err := os.OpenFile(m.journalPath(), os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		_, err = file.Write(appendLines(nil, entries...))
		err = errors.Join(err, file.Close())
	}
	m.broken = err != nil
}
