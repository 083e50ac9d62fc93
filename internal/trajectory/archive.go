// Package trajectory keeps what leases did. A node appends to a Spool on its own disk, and sends that on
// to the Archive in the store, where each lease has a few files of JSON Lines:
//
//	trajectories/TENANT/DAY/HHMM/LEASE-stay-EPOCH.jsonl   one placement: the lease's time in one slot
//	trajectories/TENANT/DAY/HHMM/LEASE-note-ID.jsonl      one record from an allocator
//
// The time is in the lease's id, so a lease's files are found with no index.
package trajectory

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/store"
)

const (
	topFolder = "trajectories"
	suffix    = ".jsonl"
	noteMark  = "-note-"
	// annotationMark begins the ids of the notes that are annotations.
	annotationMark = "a-"
)

// ErrNotFound means that nothing is kept of a lease.
var ErrNotFound = errors.New("no such trajectory")

// Archive is the trajectories in a store.
type Archive struct{ Store *store.Store }

func folderOf(tenant, lease string) (string, error) {
	began := api.IDTime(lease).UTC()
	if began.IsZero() {
		return "", ErrNotFound
	}
	return topFolder + "/" + url.PathEscape(tenant) + began.Format("/"+time.DateOnly+"/1504"), nil
}

// placementName sorts by epoch.
func placementName(lease string, epoch uint64) string {
	return fmt.Sprintf("%s-stay-%06d%s", lease, epoch, suffix)
}

func (a Archive) put(ctx context.Context, tenant, lease, name string, content io.Reader) error {
	folder, err := folderOf(tenant, lease)
	if err != nil {
		return err
	}
	return a.Store.PutFile(ctx, folder+"/"+name, content)
}

// Note adds a record to a lease's trajectory, in place of any other of that id. The record needs its
// Tenant and Lease, and id must be fit for a file's name.
func (a Archive) Note(ctx context.Context, id string, record api.Record) error {
	record.Version, record.At = api.TrajectoryVersion, time.Now().UTC()
	return a.put(ctx, record.Tenant, record.Lease, record.Lease+noteMark+id+suffix, bytes.NewReader(encode(record)))
}

func encode(record api.Record) []byte {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(record) // its numbers were decoded from JSON, and so are finite
	return line.Bytes()
}

// files returns the paths of a lease's files, by their names without the suffix of encryption.
func (a Archive) files(ctx context.Context, tenant, lease string) (map[string]string, error) {
	folder, err := folderOf(tenant, lease)
	if err != nil {
		return nil, err
	}
	names, err := a.Store.Files(ctx, folder, lease+"-")
	paths := map[string]string{}
	for _, name := range names {
		if plain, _, ok := strings.Cut(name, suffix); ok {
			paths[plain+suffix] = folder + "/" + name
		}
	}
	return paths, err
}

// Annotate is Note for a caller's record, of which a lease can have api.MaxAnnotations; each concurrent call
// may exceed that by one. If nothing is kept of the lease yet, it is refused unless exists returns nil.
func (a Archive) Annotate(ctx context.Context, id string, record api.Record, exists func() error) error {
	paths, err := a.files(ctx, record.Tenant, record.Lease)
	if errors.Is(err, ErrNotFound) || err == nil && len(paths) == 0 {
		err = exists()
	}
	if err != nil {
		return err
	}
	prefix, others := record.Lease+noteMark+annotationMark, 0
	for name := range paths {
		if strings.HasPrefix(name, prefix) && name != prefix+id+suffix {
			others++
		}
	}
	if others >= api.MaxAnnotations {
		return api.Errorf(api.CodeConflict, "lease %s has %d annotations, which is the limit; put more labels in each", record.Lease, others)
	}
	return a.Note(ctx, annotationMark+id, record)
}

// Copy writes a lease's records to w: its placements in their order, and then the notes in theirs.
// unsent has the placements that a node still holds, by epoch. It must have been read before this call,
// since a node drops a placement once the store has it.
func (a Archive) Copy(ctx context.Context, w io.Writer, tenant, lease string, unsent map[uint64]string) error {
	paths, err := a.files(ctx, tenant, lease)
	if err != nil {
		return err
	}
	held := map[string]string{}
	for epoch, lines := range unsent {
		paths[placementName(lease, epoch)], held[placementName(lease, epoch)] = "", lines
	}
	if len(paths) == 0 {
		return ErrNotFound
	}
	var notes []string
	for _, name := range slices.Sorted(maps.Keys(paths)) {
		var note strings.Builder
		switch lines, isHeld := held[name]; {
		case isHeld:
			_, err = io.WriteString(w, lines)
		case strings.HasPrefix(name, lease+"-stay-"):
			err = a.copyFile(ctx, w, paths[name])
		default:
			err = a.copyFile(ctx, &note, paths[name])
			notes = append(notes, note.String())
		}
		if err != nil {
			return err
		}
	}
	slices.SortStableFunc(notes, func(a, b string) int { return timeOf(a).Compare(timeOf(b)) })
	_, err = io.WriteString(w, strings.Join(notes, ""))
	return err
}

func timeOf(line string) time.Time {
	var record struct{ At time.Time }
	_ = json.Unmarshal([]byte(line), &record) // a damaged one comes first, for its reader to find
	return record.At
}

func (a Archive) copyFile(ctx context.Context, w io.Writer, path string) error {
	file, err := a.Store.OpenFile(ctx, path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(w, file)
	return err
}

// Expire removes the trajectories of each day that ended before cutoff.
func (a Archive) Expire(ctx context.Context, cutoff time.Time) error {
	return ExpireDays(ctx, a.Store, topFolder, cutoff)
}

// ExpireDays removes each folder top/TENANT/DAY whose day ended before cutoff. It goes on after a failure.
func ExpireDays(ctx context.Context, s *store.Store, top string, cutoff time.Time) error {
	tenants, err := s.Files(ctx, top, "")
	for _, tenant := range tenants {
		tenant, isFolder := strings.CutSuffix(tenant, "/")
		if !isFolder {
			continue
		}
		days, listErr := s.Files(ctx, top+"/"+tenant, "")
		err = errors.Join(err, listErr)
		for _, name := range days {
			if day, notADay := time.Parse(time.DateOnly+"/", name); notADay == nil && day.AddDate(0, 0, 1).Before(cutoff) {
				err = errors.Join(err, s.RemoveFolder(ctx, top+"/"+tenant+"/"+day.Format(time.DateOnly)))
			}
		}
	}
	return err
}
