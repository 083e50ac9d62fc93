package lease

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
)

// A lease's directory holds lease.json, its connections, its keys, and two files for each command that it remembers.
const (
	recordVersion = 1
	recordFile    = "lease.json"
)

// Terms is the part of a lease that never changes on its node.
type Terms struct {
	ID     string `json:"id"`
	Tenant string `json:"tenant"`
	Epoch  uint64 `json:"epoch"`
	// Grant and Group name the key in Consul that decides whether the lease was granted.
	Grant string `json:"grant"`
	Group bool   `json:"group,omitempty"`
	// Build marks the lease of a template's build.
	Build bool `json:"build,omitempty"`
	// Slot is the id of the Nomad task that the lease holds.
	Slot string `json:"slot"`
	// Origin is what a reset returns to.
	Origin instance.Origin   `json:"origin"`
	Weight int               `json:"weight"`
	Env    map[string]string `json:"env,omitempty"`
	// Allow is the egress list that the lease began with, which is the most that a reset gives.
	Allow []string `json:"allow"`
	// Parent and Disturbed come with the snapshot that Origin names, if it names one.
	Parent    string   `json:"parent,omitempty"`
	Disturbed []string `json:"disturbed,omitempty"`
	// OwnEnv is the part of Env that the caller gave.
	OwnEnv        map[string]string `json:"own_env,omitempty"`
	StandbyAfter  *time.Duration    `json:"standby_after,omitempty"`
	PauseAtExpiry bool              `json:"pause_at_expiry,omitempty"`
	Checkpoint    bool              `json:"checkpoint,omitempty"`
	FixedTTL      bool              `json:"fixed_ttl,omitempty"`
}

type state struct {
	View      api.Lease     `json:"view"`
	TTL       time.Duration `json:"ttl"`
	Confirmed bool          `json:"confirmed"`
	Sandbox   string        `json:"sandbox,omitempty"`
	// Origin is the present sandbox's.
	Origin instance.Origin `json:"origin"`
	// Episode changes with each reset, and not with a pause.
	Episode string `json:"episode"`
	// Parent is the snapshot that the sandbox last came from or was saved as.
	Parent string `json:"parent,omitempty"`
	// StillSince is when a pause that is under way began. No timeout counts the time since.
	StillSince time.Time `json:"still_since,omitzero"`
	// StoppedAtWork says that this pause is a move which stops the guest in the middle of its work.
	StoppedAtWork bool            `json:"stopped_at_work,omitempty"`
	Pausing       *pausing        `json:"pausing,omitempty"`
	Snapshots     []keyedSnapshot `json:"snapshots,omitempty"`
	ResetKeys     []string        `json:"reset_keys,omitempty"`
	// Opening is the first record of the trajectory, until that is written.
	Opening *api.Start `json:"opening,omitempty"`
	// Connected says that the sandbox has connections, or had some a moment ago.
	Connected bool `json:"connected,omitempty"`
}

type record struct {
	Terms Terms `json:"terms"`
	State state `json:"state"`
}

// dir has the epoch in its name, since a lease can come back before its last stay is cleaned up.
func (l *Lease) dir() string { return filepath.Join(l.host.Dir, fmt.Sprintf("%s-%d", l.ID, l.Epoch)) }

func (l *Lease) write() error {
	return statefile.Write(filepath.Join(l.dir(), recordFile), recordVersion, record{l.Terms, l.state})
}

// saveLocked lets the lease go on when the disk is full, and leaves the write to Inspect. A driver that
// restarts from a stale record finds its sandbox gone or the disk full, and blames the platform.
func (l *Lease) saveLocked() {
	err := l.write()
	if l.stale = err != nil; l.stale {
		l.log.Error("the lease's record is out of date", "error", err)
	}
}

// Remove deletes all that the node keeps of a lease that has ended.
func (l *Lease) Remove() error {
	l.workers.Wait()
	if err := os.RemoveAll(l.dir()); err != nil {
		return err
	}
	// Only now can no driver add to it.
	l.trail.Load().Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.account.Close()
	return nil
}

// readStarts returns the commands that a lease's directory has, oldest first. It passes over only those
// that are damaged: one that was left out for a passing error would run again at its repeat.
func readStarts(host *Host, dir string) ([]start, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var starts []start
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".start" {
			continue
		}
		var s start
		switch err := statefile.Read(filepath.Join(dir, entry.Name()), recordVersion, &s); {
		case err == nil:
			starts = append(starts, s)
		case statefile.Lost(err):
			host.Logger.Error("a command's record is damaged", "error", err)
		default:
			return nil, err
		}
	}
	slices.SortFunc(starts, func(a, b start) int { return a.Seq - b.Seq })
	return starts, nil
}

// Load takes over the lease that an earlier driver kept in a directory of host.Dir, with its sandbox and its running
// commands. The error wraps statefile.ErrNewer if a later release wrote it.
func Load(ctx context.Context, host *Host, dir string) (*Lease, error) {
	var r record
	if err := statefile.Read(filepath.Join(host.Dir, dir, recordFile), recordVersion, &r); err != nil {
		return nil, err
	}
	starts, err := readStarts(host, filepath.Join(host.Dir, dir))
	if err != nil {
		return nil, err
	}
	l := newLease(host, r.Terms, r.State)
	if r.State.Confirmed {
		l.openTrailLocked() // nobody else has the lease yet
	}
	if l.Over() {
		l.stop()
		return l, nil
	}
	if l.network == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.resumeAccountLocked(nil)
		if l.evicted = true; r.State.Pausing != nil {
			l.finishPauseLocked()
		} else {
			l.endLocked(api.ReasonDrained, "Nomad stopped its slot while the driver was down")
		}
		return l, nil
	}
	var b *instance.Instance
	var lost error
	if r.State.View.State == api.StateRunning {
		b, lost = host.Stock.Adopt(ctx, r.State.Sandbox, r.State.Origin, l.Weight)
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.resumeAccountLocked(b)
	if lost != nil {
		l.failLocked(&instance.Failure{Reason: api.ReasonRuntimeCrashed, Detail: lost.Error()})
	} else if b != nil {
		b.ExpectTimeouts()
		l.attachLocked(b)
		l.inspectDiskLocked()
	}
	if r.State.Pausing != nil {
		l.finishPauseLocked()
	}
	var away time.Duration
	if since := r.State.StillSince; !since.IsZero() {
		away, l.state.StillSince = time.Since(since), time.Time{}
		l.noteStopLocked(away)
		l.saveLocked()
	}
	l.loadExecsLocked(starts, away)
	// A command with a network may have waited in vain for a lookup, even if it had no connection.
	if b != nil && (r.State.Connected || l.execs.running > 0 && len(r.State.View.Egress.Allow) > 0) {
		l.disturbLocked(api.DisturbedConnectionCut)
	}
	l.touchLocked()
	return l, nil
}
