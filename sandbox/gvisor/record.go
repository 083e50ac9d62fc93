package gvisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/paddock-rl/paddock/sandbox"
	"github.com/paddock-rl/paddock/sandbox/cgroup"
	"github.com/paddock-rl/paddock/sandbox/pidfd"
)

// The files in a sandbox's directory, beside runsc's own.
const (
	recordFile  = "record.json"
	toGuest     = "stdin"
	fromGuest   = "stdout"
	pausedMark  = "paused"
	runscLog    = "runsc.log"
	panicLog    = "panic.log"
	goferLog    = "gofer.log"
	exitMetrics = "exit.metrics"
)

const recordVersion = 1

// errTorn says that a record was never written in full, which only a crash can cause.
var errTorn = errors.New("the record is missing or cut short")

// record is what a later process needs to adopt or remove a sandbox. It is written before anything
// that it names is made, and is not synced, since no sandbox outlives the host's kernel.
type record struct {
	Version int             `json:"version"`
	Shape   sandbox.Shape   `json:"shape"`
	Mounts  []sandbox.Mount `json:"mounts,omitempty"`
	GPUs    []int           `json:"gpus,omitempty"`
	Build   string          `json:"build"`
	Root    string          `json:"root"`
	Cgroup  *cgroup.Group   `json:"cgroup"`
	// Sentry and Gofer are set once the sandbox has started.
	Sentry pidfd.Identity `json:"sentry,omitzero"`
	Gofer  pidfd.Identity `json:"gofer,omitzero"`
	// SurvivedOOMs counts kills at the sandbox's own limit that it is known to have outlived.
	SurvivedOOMs int `json:"survived_ooms,omitempty"`
}

func loadRecord(dir string) (record, error) {
	var rec record
	data, err := os.ReadFile(filepath.Join(dir, recordFile))
	if errors.Is(err, os.ErrNotExist) || err == nil && !json.Valid(data) {
		return rec, errTorn
	}
	if err != nil {
		return rec, err
	}
	if err := json.Unmarshal(data, &rec); err != nil || rec.Version != recordVersion || rec.Cgroup == nil {
		return rec, fmt.Errorf("%s is not a record of version %d: use the release that wrote it", filepath.Join(dir, recordFile), recordVersion)
	}
	return rec, nil
}
