package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
)

// RecordFile, in a sandbox's directory, has what a later process needs to adopt or remove the sandbox. It is
// written before anything that it names is made, and is not synced, since no sandbox outlives the host's kernel.
const RecordFile = "record.json"

// ErrTorn says that a record was never written in full, which only a crash can cause.
var ErrTorn = errors.New("the record is missing or cut short")

// LoadRecord reads the RecordFile in dir, which must have the version and name a cgroup. It may return ErrTorn.
func LoadRecord[R any](dir string, version int) (R, error) {
	var rec R
	path := filepath.Join(dir, RecordFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) || err == nil && !json.Valid(data) {
		return rec, ErrTorn
	}
	if err != nil {
		return rec, err
	}
	var head struct {
		Version int           `json:"version"`
		Cgroup  *cgroup.Group `json:"cgroup"`
	}
	if json.Unmarshal(data, &head) != nil || head.Version != version || head.Cgroup == nil || json.Unmarshal(data, &rec) != nil {
		return rec, fmt.Errorf("%s is not a record of version %d: use the release that wrote it", path, version)
	}
	return rec, nil
}
