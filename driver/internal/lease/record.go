package lease

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// A lease's directory holds lease.json, its connections, its keys, its latest grades, and two files for each command
// that it remembers.
// A pause adds two files to its snapshot, so that all this travels with the lease: a part of lease.json, and
// an archive of the other files.
const (
	recordVersion   = 1
	recordFile      = "lease.json"
	pausedStateFile = "lease-state.json"
	pausedFilesFile = "lease-files.tar"
)

// record is the content of lease.json.
type record struct {
	Terms Terms       `json:"terms"`
	State storedState `json:"state"`
}

func (r record) write(dir string) error {
	return statefile.Write(filepath.Join(dir, recordFile), recordVersion, r)
}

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

// dirIn has the epoch in its name, since a lease can come back before its last placement is cleaned up.
func (t Terms) dirIn(host *Host) string {
	return filepath.Join(host.Dir, fmt.Sprintf("%s-%d", t.ID, t.Epoch))
}

// storedState is the part of a lease that changes.
type storedState struct {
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

// pausing is a pause whose snapshot is durable, and that Consul may or may not have recorded.
type pausing struct {
	View  api.Lease     `json:"view"`
	Saved nodeapi.Saved `json:"saved"`
}

// keyedSnapshot is the snapshot that an idempotency key led to.
type keyedSnapshot struct {
	Key     string `json:"key"`
	Request string `json:"request"`
	ID      string `json:"id"`
}

// pausedState is the part of storedState that travels with a pause.
type pausedState struct {
	StillSince    time.Time       `json:"still_since"`
	StoppedAtWork bool            `json:"stopped_at_work,omitempty"`
	Episode       string          `json:"episode"`
	ResetKeys     []string        `json:"reset_keys,omitempty"`
	Snapshots     []keyedSnapshot `json:"snapshots,omitempty"`
}

// pack adds what a lease remembers to the snapshot of its pause.
func pack(s storedState, leaseDir, snapshotDir string) error {
	paused := pausedState{s.StillSince, s.StoppedAtWork, s.Episode, s.ResetKeys, s.Snapshots}
	if err := statefile.Write(filepath.Join(snapshotDir, pausedStateFile), recordVersion, paused); err != nil {
		return err
	}
	entries, err := os.ReadDir(leaseDir)
	if err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(snapshotDir, pausedFilesFile))
	if err != nil {
		return err
	}
	archive := tar.NewWriter(file)
	for _, entry := range entries {
		if name := entry.Name(); err == nil && name != recordFile && name != keysFile && !strings.HasSuffix(name, ".tmp") {
			err = packFile(archive, leaseDir, name)
		}
	}
	if err == nil { // last, so that it has the key of any command that was dropped meanwhile
		err = packFile(archive, leaseDir, keysFile)
	}
	return errors.Join(err, archive.Close(), file.Close())
}

func packFile(archive *tar.Writer, dir, name string) error {
	data, err := os.ReadFile(filepath.Join(dir, name))
	if errors.Is(err, fs.ErrNotExist) { // the lease has just forgotten an old command
		return nil
	}
	if err == nil {
		err = archive.WriteHeader(&tar.Header{Name: name, Mode: 0o600, Size: int64(len(data))})
	}
	if err == nil {
		_, err = archive.Write(data)
	}
	return err
}

// unpack undoes pack. It does nothing for a checkpoint, to which nothing was added.
func unpack(s *storedState, leaseDir, snapshotDir string) error {
	var paused pausedState
	if err := statefile.Read(filepath.Join(snapshotDir, pausedStateFile), recordVersion, &paused); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	s.StillSince, s.StoppedAtWork = paused.StillSince, paused.StoppedAtWork
	s.Episode, s.ResetKeys, s.Snapshots = paused.Episode, paused.ResetKeys, paused.Snapshots

	file, err := os.Open(filepath.Join(snapshotDir, pausedFilesFile))
	if err != nil {
		return err
	}
	defer file.Close()
	for archive := tar.NewReader(file); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		var data []byte
		if err == nil {
			data, err = io.ReadAll(archive)
		}
		if err == nil {
			err = os.WriteFile(filepath.Join(leaseDir, filepath.Base(header.Name)), data, 0o600)
		}
		if err != nil {
			return fmt.Errorf("unpacking the lease's history: %w", err)
		}
	}
}
