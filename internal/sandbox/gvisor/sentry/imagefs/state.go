package imagefs

import (
	"context"

	"gvisor.dev/gvisor/pkg/state"
)

// These methods put the package's types into a snapshot. gVisor generates the like for its own.

func init() {
	state.Register((*filesystemType)(nil))
	state.Register((*filesystem)(nil))
	state.Register((*file)(nil))
}

func save(sink state.Sink, fields ...any) {
	for i, field := range fields {
		sink.Save(i, field)
	}
}

func load(source state.Source, fields ...any) {
	for i, field := range fields {
		source.Load(i, field)
	}
}

func (*filesystemType) StateTypeName() string                   { return "paddock/imagefs.filesystemType" }
func (*filesystemType) StateFields() []string                   { return []string{} }
func (*filesystemType) StateSave(state.Sink)                    {}
func (*filesystemType) StateLoad(context.Context, state.Source) {}

func (*filesystem) StateTypeName() string { return "paddock/imagefs.filesystem" }

func (*filesystem) StateFields() []string {
	return []string{"FilesystemImpl", "vfsfs", "host", "creds", "device", "linkNames"}
}

func (fs *filesystem) saved() []any {
	return []any{&fs.FilesystemImpl, &fs.vfsfs, &fs.host, &fs.creds, &fs.device, &fs.links.names}
}

func (fs *filesystem) StateSave(sink state.Sink) { save(sink, fs.saved()...) }

func (fs *filesystem) StateLoad(_ context.Context, source state.Source) { load(source, fs.saved()...) }

func (*file) StateTypeName() string { return "paddock/imagefs.file" }
func (*file) StateFields() []string { return []string{"FileDescriptionImpl", "vfsfd", "opened", "fs"} }

func (f *file) saved() []any { return []any{&f.FileDescriptionImpl, &f.vfsfd, &f.opened, &f.fs} }

func (f *file) StateSave(sink state.Sink)                        { save(sink, f.saved()...) }
func (f *file) StateLoad(_ context.Context, source state.Source) { load(source, f.saved()...) }
