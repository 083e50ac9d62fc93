package envd

import (
	"context"
	"encoding/base64"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// filesystem serves the RPCs of the service filesystem.Filesystem, for one request.
type filesystem struct {
	native
	user *user
	rpc  *rpc
}

// metadataPrefix makes the key of a file's metadata the name of an extended attribute.
const metadataPrefix = "user.e2b."

// entry describes a file. For a symbolic link, Type and Mode are those of its target.
type entry struct {
	Name          string            `json:"name"`
	Type          string            `json:"type,omitempty"`
	Path          string            `json:"path"`
	Size          int64             `json:"size,string"`
	Mode          uint32            `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	SymlinkTarget string            `json:"symlinkTarget,omitempty"`
	IsSymlink     bool              `json:"isSymlink,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

var (
	entryTypes = map[api.FileType]string{api.FileRegular: "FILE_TYPE_FILE", api.FileDirectory: "FILE_TYPE_DIRECTORY"}
	typeBits   = map[api.FileType]fs.FileMode{api.FileDirectory: fs.ModeDir, api.FileSymlink: fs.ModeSymlink, api.FileOther: fs.ModeIrregular}
)

func entryOf(f api.FileInfo) entry {
	perm := fs.FileMode(f.Mode).Perm()
	e := entry{
		Name: path.Base(f.Path), Type: entryTypes[f.Type], Path: f.Path, Size: f.Size, Mode: uint32(perm),
		Permissions: (typeBits[f.Type] | perm).String(), Owner: f.User, Group: f.Group, ModifiedTime: f.ModifiedAt,
		Metadata: map[string]string{},
	}
	if f.Type == api.FileSymlink {
		e.IsSymlink, e.SymlinkTarget = true, f.Target
		e.Type, e.Mode = entryTypes[f.TargetType], uint32(fs.FileMode(f.TargetMode).Perm())
	}
	for name, value := range f.Attributes {
		if key, ok := strings.CutPrefix(name, metadataPrefix); ok {
			e.Metadata[key] = value
		}
	}
	return e
}

func entryReply(f api.FileInfo, err error) (object, error) { return object{"entry": entryOf(f)}, err }

type pathRequest struct {
	Path string `json:"path"`
}

func (fsys filesystem) stat(ctx context.Context, req pathRequest) (object, error) {
	name, err := fsys.user.resolve(ctx, req.Path)
	if err != nil {
		return nil, err
	}
	return entryReply(fsys.API.Stat(ctx, fsys.Lease, name))
}

func (fsys filesystem) makeDir(ctx context.Context, req pathRequest) (object, error) {
	name, err := fsys.user.resolve(ctx, req.Path)
	if err != nil {
		return nil, err
	}
	// Whatever else is wrong with the path, making it will say.
	if old, err := fsys.API.Stat(ctx, fsys.Lease, name); err == nil && (old.Type == api.FileDirectory || old.TargetType == api.FileDirectory) {
		return nil, failf(alreadyExists, "the directory %s exists already", name)
	}
	return entryReply(fsys.API.MakeDirectory(ctx, fsys.Lease, name, fsys.user.name()))
}

type moveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

func (fsys filesystem) move(ctx context.Context, req moveRequest) (object, error) {
	from, err := fsys.user.resolve(ctx, req.Source)
	if err != nil {
		return nil, err
	}
	to, err := fsys.user.resolve(ctx, req.Destination)
	if err != nil {
		return nil, err
	}
	return entryReply(fsys.API.Move(ctx, fsys.Lease, api.MoveRequest{From: from, To: to, User: fsys.user.name()}))
}

func (fsys filesystem) remove(ctx context.Context, req pathRequest) (empty, error) {
	name, err := fsys.user.resolve(ctx, req.Path)
	if err != nil {
		return empty{}, err
	}
	return empty{}, fsys.API.RemoveFile(ctx, fsys.Lease, name)
}

type listRequest struct {
	Path  string `json:"path"`
	Depth uint32 `json:"depth"`
}

func (fsys filesystem) listDir(ctx context.Context, req listRequest) (object, error) {
	name, err := fsys.user.resolve(ctx, req.Path)
	if err != nil {
		return nil, err
	}
	files, err := fsys.API.ListDirectory(ctx, fsys.Lease, name, int(min(max(req.Depth, 1), api.MaxDepth)))
	entries := make([]entry, len(files))
	for i, f := range files {
		entries[i] = entryOf(f)
	}
	return object{"entries": entries}, err
}

type watchRequest struct {
	Path         string `json:"path"`
	Recursive    bool   `json:"recursive"`
	IncludeEntry bool   `json:"includeEntry"`
}

// watcher is a native watch. Its text form is the id that callers get, so that nothing has to be stored.
type watcher struct {
	id string
	// dir is set if events are to describe their files.
	dir string
}

func (w watcher) String() string {
	return w.id + "." + base64.RawURLEncoding.EncodeToString([]byte(w.dir))
}

type watcherRequest struct {
	WatcherID string `json:"watcherId"`
}

func (r watcherRequest) watcher() (watcher, error) {
	id, encoded, ok := strings.Cut(r.WatcherID, ".")
	dir, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ok || err != nil || id == "" {
		return watcher{}, failf(notFound, "no watcher has the id %.100q", r.WatcherID)
	}
	return watcher{id, string(dir)}, nil
}

func (fsys filesystem) watch(ctx context.Context, req watchRequest) (watcher, error) {
	dir, err := fsys.user.resolve(ctx, req.Path)
	if err != nil {
		return watcher{}, err
	}
	made, err := fsys.API.Watch(ctx, fsys.Lease, api.WatchRequest{Path: dir, Recursive: req.Recursive})
	if !req.IncludeEntry {
		dir = ""
	}
	return watcher{made.ID, dir}, err
}

type fileEvent struct {
	Name  string `json:"name"`
	Type  string `json:"type"`
	Entry *entry `json:"entry,omitempty"`
}

func (fsys filesystem) fileEvent(ctx context.Context, w watcher, e api.FileEvent) (fileEvent, error) {
	if e.Change == api.ChangeOverflow {
		return fileEvent{}, failf(dataLoss, "changes came faster than the watch was read, and some were lost")
	}
	event := fileEvent{Name: e.Path, Type: "EVENT_TYPE_" + strings.ToUpper(string(e.Change))}
	if w.dir != "" && e.Change != api.ChangeRemove && e.Change != api.ChangeRename {
		// The file may have gone since.
		if f, err := fsys.API.Stat(ctx, fsys.Lease, path.Join(w.dir, e.Path)); err == nil {
			event.Entry = new(entryOf(f))
		} else if api.CodeOf(err) != api.CodeNotFound {
			return event, err
		}
	}
	return event, nil
}

func (fsys filesystem) watchDir(ctx context.Context, req watchRequest) error {
	// A caller that hangs up at once must not leave a watch whose id nobody has.
	uncancelled, cancel := context.WithTimeout(context.WithoutCancel(ctx), api.DefaultRetryFor)
	defer cancel()
	w, err := fsys.watch(uncancelled, req)
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		defer cancel()
		_ = fsys.API.EndWatch(ctx, fsys.Lease, w.id) // the sandbox ends abandoned watches when it needs the room
	}()
	return fsys.rpc.within(ctx, func(ctx context.Context) error {
		if err := fsys.rpc.begin(object{"start": empty{}}, object{"keepalive": empty{}}); err != nil {
			return err
		}
		return fsys.sendEvents(ctx, w)
	})
}

func (fsys filesystem) sendEvents(ctx context.Context, w watcher) error {
	for next := int64(0); ; {
		var list api.FileEventList
		err := retryWhileUnavailable(ctx, func() (err error) {
			list, err = fsys.API.WatchEvents(ctx, fsys.Lease, w.id, next, api.MaxWait)
			return err
		})
		if err != nil {
			return err
		}
		for _, e := range list.Events {
			event, err := fsys.fileEvent(ctx, w, e)
			if err == nil {
				err = fsys.rpc.stream.send(object{"filesystem": event})
			}
			if err != nil {
				return err
			}
		}
		next = list.Next
	}
}

func (fsys filesystem) createWatcher(ctx context.Context, req watchRequest) (object, error) {
	w, err := fsys.watch(ctx, req)
	return object{"watcherId": w.String()}, err
}

func (fsys filesystem) getWatcherEvents(ctx context.Context, req watcherRequest) (object, error) {
	w, err := req.watcher()
	if err != nil {
		return nil, err
	}
	list, err := fsys.API.WatchEvents(ctx, fsys.Lease, w.id, -1, 0)
	events := make([]fileEvent, len(list.Events))
	for i := 0; i < len(events) && err == nil; i++ {
		fsys.rpc.committed = true
		events[i], err = fsys.fileEvent(ctx, w, list.Events[i])
	}
	return object{"events": events}, err
}

func (fsys filesystem) removeWatcher(ctx context.Context, req watcherRequest) (empty, error) {
	w, err := req.watcher()
	if err != nil {
		return empty{}, err
	}
	return empty{}, fsys.API.EndWatch(ctx, fsys.Lease, w.id)
}
