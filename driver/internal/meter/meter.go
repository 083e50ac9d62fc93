// Package meter adds up what each lease uses on its node, and the time for which slots stand unleased.
//
//	accounts, in memory ──► the journal, for the next driver ──► the outbox ──► the store
//
// Nothing is counted twice, wherever a driver dies: a batch is only ever replaced as a whole, and none reaches the outbox
// before the journal names it. What a death can lose is the last moment's changes.
package meter

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/usage"
)

const (
	// flushEvery is the longest between two writes of the open batch. After a placement's end one comes sooner: a second after
	// the last, and restPerAccount more for each account, so that the bytes written in a second are bounded.
	flushEvery     = 30 * time.Second
	restPerAccount = 10 * time.Millisecond
	// batchPlacements is how many placements that are over fill a batch before its hour ends.
	batchPlacements = 5000
)

// Config says where a Meter keeps its files, and where it sends to.
type Config struct {
	Dir     string
	Node    string
	Archive usage.Archive
	Logger  hclog.Logger
	// CheckStore, if set, returns an error while the store is not the cluster's, where no sum would find a batch.
	CheckStore func(context.Context) error
	// Now is time.Now if nil.
	Now func() time.Time
}

// Meter is a node's accounts. It is safe for concurrent use.
type Meter struct {
	config Config
	now    func() time.Time
	// noted wakes the writer of the journal, and posted the sender.
	noted, posted chan struct{}
	backlog       atomic.Int64

	// writing is held around the journal's file, and guards sealed and broken. It is taken before mu.
	writing sync.Mutex
	// sealed is a full batch that the outbox lacks.
	sealed *batch
	// broken says that the journal is not fit to append to.
	broken bool

	mu        sync.Mutex
	open      header
	accounts  map[string]*Account
	pools     map[Pool]*Account
	dirty     map[*Account]struct{}
	endedSome bool
}

// batch is a file of the outbox.
type batch struct {
	ID      string         `json:"id"`
	Records []usage.Record `json:"records"`
}

// Open takes over what an earlier driver left. Those placements are over, unless Resume names them before Run.
func Open(config Config) (*Meter, error) {
	m := &Meter{
		config: config, now: config.Now, noted: make(chan struct{}, 1), posted: make(chan struct{}, 1), broken: true,
		accounts: map[string]*Account{}, pools: map[Pool]*Account{}, dirty: map[*Account]struct{}{},
	}
	if m.now == nil {
		m.now = time.Now
	}
	if err := os.MkdirAll(config.Dir, 0o700); err != nil {
		return nil, err
	}
	m.open = m.newHeader()
	return m, m.readJournal()
}

func (m *Meter) newHeader() header {
	return header{Version: fileVersion, Batch: api.NewID(), Hour: m.now().Truncate(time.Hour).UTC()}
}

func (m *Meter) addLocked(subject usage.Subject) *Account {
	a := &Account{meter: m, entry: entry{Subject: subject}}
	m.accounts[keyOf(subject)] = a
	return a
}

// noteLocked asks for an account to be written to the journal.
func (m *Meter) noteLocked(a *Account) {
	m.dirty[a] = struct{}{}
	signal(m.noted)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Run keeps the journal and sends batches to the store, until ctx is done. A last Flush is up to the caller.
func (m *Meter) Run(ctx context.Context) {
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() { m.keepSending(ctx) })
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for flushedAt, failing := (time.Time{}), false; ; {
		if m.due(time.Since(flushedAt)) {
			err := m.Flush()
			if err != nil && !failing {
				m.config.Logger.Error("usage cannot be written to the node's disk, and remains in memory", "error", err)
			}
			flushedAt, failing = time.Now(), err != nil
		}
		select {
		case <-ctx.Done():
			return
		case <-m.noted:
			m.Note()
		case <-tick.C:
		}
	}
}

func (m *Meter) due(rested time.Duration) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return rested >= flushEvery || rested >= time.Second && m.hourIsOverLocked() ||
		m.endedSome && rested >= time.Second+time.Duration(len(m.accounts))*restPerAccount
}

func (m *Meter) hourIsOverLocked() bool { return !m.now().Truncate(time.Hour).Equal(m.open.Hour) }

// Flush writes the journal anew, and puts the figures so far in the outbox.
func (m *Meter) Flush() error {
	m.writing.Lock()
	defer m.writing.Unlock()
	m.mu.Lock()
	m.advancePoolsLocked()
	if m.sealed == nil && (m.hourIsOverLocked() || m.fullLocked()) {
		m.sealed = m.sealLocked()
	}
	open, sofar, entries := m.open, m.batchLocked(), make([]entry, 0, len(m.accounts))
	for _, a := range m.accounts {
		entries = append(entries, a.entry)
	}
	clear(m.dirty)
	m.endedSome = false
	m.mu.Unlock()

	m.broken = true
	if m.sealed != nil {
		if err := m.post(m.sealed); err != nil {
			return err
		}
		m.sealed = nil
	}
	if err := m.writeJournal(open, entries); err != nil {
		return err
	}
	m.broken = false
	return m.post(sofar)
}

func (m *Meter) fullLocked() bool {
	over := 0
	for _, a := range m.accounts {
		if !a.held {
			over++
		}
	}
	return over >= batchPlacements
}

func (m *Meter) batchLocked() *batch {
	b := &batch{ID: m.open.Batch}
	for _, a := range m.accounts {
		if a.Batch != (api.Consumption{}) {
			b.Records = append(b.Records, usage.Record{Hour: m.open.Hour, Node: m.config.Node, Subject: a.Subject, Consumption: a.Batch})
		}
	}
	return b
}

// sealLocked returns the open batch, and opens the next.
func (m *Meter) sealLocked() *batch {
	sealed := m.batchLocked()
	for key, a := range m.accounts {
		a.Batch = api.Consumption{}
		if !a.held {
			delete(m.accounts, key)
		}
	}
	m.open = m.newHeader()
	return sealed
}
