package envd

import (
	"context"
	"encoding/base64"
	"path"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
)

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

func (c *call) watch(ctx context.Context, req watchRequest) (watcher, error) {
	dir, err := c.resolve(ctx, req.Path)
	if err != nil {
		return watcher{}, err
	}
	made, err := c.API.Watch(ctx, c.Lease, api.WatchRequest{Path: dir, Recursive: req.Recursive})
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

func (c *call) fileEvent(ctx context.Context, w watcher, e api.FileEvent) (fileEvent, error) {
	if e.Change == api.ChangeOverflow {
		return fileEvent{}, failf(dataLoss, "changes came faster than the watch was read, and some were lost")
	}
	event := fileEvent{Name: e.Path, Type: "EVENT_TYPE_" + strings.ToUpper(string(e.Change))}
	if w.dir != "" && e.Change != api.ChangeRemove && e.Change != api.ChangeRename {
		// The file may have gone since.
		if f, err := c.API.Stat(ctx, c.Lease, path.Join(w.dir, e.Path)); err == nil {
			event.Entry = new(entryOf(f))
		} else if api.CodeOf(err) != api.CodeNotFound {
			return event, err
		}
	}
	return event, nil
}

func (c *call) watchDir(ctx context.Context, req watchRequest) error {
	// A caller that hangs up at once must not leave a watch whose id nobody has.
	steady, cancel := context.WithTimeout(context.WithoutCancel(ctx), api.DefaultRetryFor)
	defer cancel()
	w, err := c.watch(steady, req)
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		defer cancel()
		_ = c.API.EndWatch(ctx, c.Lease, w.id) // the sandbox ends abandoned watches when it needs the room
	}()
	return c.within(ctx, func(ctx context.Context) error {
		if err := c.begin(object{"start": empty{}}, object{"keepalive": empty{}}); err != nil {
			return err
		}
		return c.sendEvents(ctx, w)
	})
}

func (c *call) sendEvents(ctx context.Context, w watcher) error {
	for next := int64(0); ; {
		var list api.FileEventList
		err := persist(ctx, func() (err error) {
			list, err = c.API.WatchEvents(ctx, c.Lease, w.id, next, api.MaxWait)
			return err
		})
		if err != nil {
			return err
		}
		for _, e := range list.Events {
			event, err := c.fileEvent(ctx, w, e)
			if err == nil {
				err = c.stream.send(object{"filesystem": event})
			}
			if err != nil {
				return err
			}
		}
		next = list.Next
	}
}

func (c *call) createWatcher(ctx context.Context, req watchRequest) (object, error) {
	w, err := c.watch(ctx, req)
	return object{"watcherId": w.String()}, err
}

func (c *call) getWatcherEvents(ctx context.Context, req watcherRequest) (object, error) {
	w, err := req.watcher()
	if err != nil {
		return nil, err
	}
	list, err := c.API.WatchEvents(ctx, c.Lease, w.id, -1, 0)
	events := make([]fileEvent, len(list.Events))
	for i := 0; i < len(events) && err == nil; i++ {
		c.committed = true
		events[i], err = c.fileEvent(ctx, w, list.Events[i])
	}
	return object{"events": events}, err
}

func (c *call) removeWatcher(ctx context.Context, req watcherRequest) (empty, error) {
	w, err := req.watcher()
	if err != nil {
		return empty{}, err
	}
	return empty{}, c.API.EndWatch(ctx, c.Lease, w.id)
}
