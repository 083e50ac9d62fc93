package lease

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
)

const gradeSuffix = ".grade"

var errOtherGrade = api.Errorf(api.CodeConflict, "the Idempotency-Key was already used for another grade")

// gradeLog keeps the latest api.MaxGrades outcomes of a lease's grades, each in a file that is named for its key.
// A repeat of an older key grades again.
type gradeLog struct{ dir string }

// storedGrade is the content of such a file. Grade is nil while a grade in place is under way.
type storedGrade struct {
	// Request is a fingerprint.
	Request string     `json:"request"`
	Grade   *api.Grade `json:"grade,omitempty"`
}

func (l gradeLog) path(key string) string { return filepath.Join(l.dir, fingerprint(key)+gradeSuffix) }

// find returns nil for a key that it does not know.
func (l gradeLog) find(key, request string) (*storedGrade, error) {
	var stored storedGrade
	switch err := statefile.Read(l.path(key), recordVersion, &stored); {
	case statefile.Lost(err):
		return nil, nil
	case err != nil:
		return nil, err
	case stored.Request != request:
		return nil, errOtherGrade
	default:
		return &stored, nil
	}
}

func (l gradeLog) write(key string, stored storedGrade) error {
	l.makeRoom()
	return statefile.Write(l.path(key), recordVersion, stored)
}

// makeRoom passes over errors, since the files go with the lease at the latest.
func (l gradeLog) makeRoom() {
	entries, _ := os.ReadDir(l.dir)
	var files []fs.FileInfo
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != gradeSuffix {
			continue
		}
		if info, err := entry.Info(); err == nil {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for _, old := range files[min(len(files), api.MaxGrades):] {
		_ = os.Remove(filepath.Join(l.dir, old.Name()))
	}
}
