package envd

import (
	"context"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
)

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

func (c *call) stat(ctx context.Context, req pathRequest) (object, error) {
	name, err := c.resolve(ctx, req.Path)
	if err != nil {
		return nil, err
	}
	return entryReply(c.API.Stat(ctx, c.Lease, name))
}

func (c *call) makeDir(ctx context.Context, req pathRequest) (object, error) {
	name, err := c.resolve(ctx, req.Path)
	if err != nil {
		return nil, err
	}
	// Whatever else is wrong with the path, making it will say.
	if old, err := c.API.Stat(ctx, c.Lease, name); err == nil && (old.Type == api.FileDirectory || old.TargetType == api.FileDirectory) {
		return nil, failf(alreadyExists, "the directory %s exists already", name)
	}
	return entryReply(c.API.MakeDirectory(ctx, c.Lease, name, c.user()))
}

type moveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

func (c *call) move(ctx context.Context, req moveRequest) (object, error) {
	from, err := c.resolve(ctx, req.Source)
	if err != nil {
		return nil, err
	}
	to, err := c.resolve(ctx, req.Destination)
	if err != nil {
		return nil, err
	}
	return entryReply(c.API.Move(ctx, c.Lease, api.MoveRequest{From: from, To: to, User: c.user()}))
}

func (c *call) remove(ctx context.Context, req pathRequest) (empty, error) {
	name, err := c.resolve(ctx, req.Path)
	if err != nil {
		return empty{}, err
	}
	return empty{}, c.API.RemoveFile(ctx, c.Lease, name)
}

type listRequest struct {
	Path  string `json:"path"`
	Depth uint32 `json:"depth"`
}

func (c *call) listDir(ctx context.Context, req listRequest) (object, error) {
	name, err := c.resolve(ctx, req.Path)
	if err != nil {
		return nil, err
	}
	files, err := c.API.ListDirectory(ctx, c.Lease, name, int(min(max(req.Depth, 1), api.MaxDepth)))
	entries := make([]entry, len(files))
	for i, f := range files {
		entries[i] = entryOf(f)
	}
	return object{"entries": entries}, err
}
