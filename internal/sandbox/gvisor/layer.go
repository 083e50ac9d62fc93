package gvisor

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
)

const (
	whiteoutPrefix = ".wh."
	opaqueName     = ".wh..wh..opq"
	// omittedBytes bounds what is remembered of files that are left out, in case a hard link needs one.
	omittedBytes = 1 << 20

	xattrRecords   = "SCHILY.xattr."
	aclRecords     = xattrRecords + "system.posix_acl_"
	overlayRecords = xattrRecords + "trusted.overlay."
	opaqueRecord   = overlayRecords + "opaque"
)

// layerWriter turns gVisor's tar of a writable layer into an OCI layer. That tar marks deletions as overlayfs
// does: a whiteout is a device, and a directory that replaced a lower one has an extended attribute.
type layerWriter struct {
	out *tar.Writer
	// root is the read-only root on the host, and merged has its directories that show through the upper ones.
	root   string
	merged map[string]bool
	// omit lists the paths that are left out, with all under them.
	omit      []string
	whiteouts map[string]bool
	// omitted has the contents of files that were left out.
	omitted map[string][]byte
	room    int64
	// moved names the hard link that has taken the place of an omitted file.
	moved map[string]string
}

func newLayerWriter(w io.Writer, root string, omit []string) *layerWriter {
	return &layerWriter{
		out: tar.NewWriter(w), root: root, merged: map[string]bool{"/": true}, omit: omit, room: omittedBytes,
		whiteouts: map[string]bool{}, omitted: map[string][]byte{}, moved: map[string]string{},
	}
}

func (l *layerWriter) convert(upper io.Reader) error { return eachEntry(upper, l.add) }

func eachEntry(upper io.Reader, each func(*tar.Header, io.Reader) error) error {
	in := tar.NewReader(upper)
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = each(header, in)
		}
		if err != nil {
			return err
		}
	}
}

func isWhiteout(header *tar.Header) bool {
	return header.Typeflag == tar.TypeChar && header.Devmajor == 0 && header.Devminor == 0
}

func (l *layerWriter) omits(name string) bool {
	return slices.ContainsFunc(l.omit, func(dir string) bool { return within(name, dir) })
}

func (l *layerWriter) add(header *tar.Header, body io.Reader) error {
	name := path.Clean("/" + header.Name)
	if name == "/" {
		return nil
	}
	dir, base := path.Dir(name), path.Base(name)
	// gVisor saves inodes by making later whiteouts hard links to the first.
	deleted := isWhiteout(header) || header.Typeflag == tar.TypeLink && l.whiteouts[path.Clean("/"+header.Linkname)]
	if deleted {
		l.whiteouts[name] = true
	}
	if l.omits(name) {
		return l.remember(name, header, body)
	}
	if strings.HasPrefix(base, whiteoutPrefix) {
		return fmt.Errorf("a layer cannot hold %q, since names that start with %s mark deletions: remove it", name, whiteoutPrefix)
	}
	if deleted {
		return l.mark(dir, whiteoutPrefix+base)
	}
	opaque, err := l.hidesLower(name, header)
	if err != nil {
		return err
	}
	records, err := portableRecords(header.PAXRecords)
	if err != nil {
		return fmt.Errorf("%q: %w", name, err)
	}
	header.Name, header.Format, header.PAXRecords = name[1:], tar.FormatUnknown, records
	header.Xattrs = nil //nolint:staticcheck // The reader fills it, and the writer would prefer it to the records.
	// The writer would round. Python compares whole seconds, and would take the .pyc of such a file for stale.
	header.ModTime = header.ModTime.Truncate(time.Second)
	switch header.Typeflag {
	case tar.TypeDir:
		header.Name += "/"
	case tar.TypeLink:
		target := path.Clean("/" + header.Linkname)
		if moved, ok := l.moved[target]; ok {
			target = moved
		}
		header.Linkname = target[1:]
		if l.omits(target) {
			data, ok := l.omitted[target]
			if !ok {
				return fmt.Errorf("%q is a hard link to the runtime's %q: copy the file instead", name, target)
			}
			l.moved[target] = name
			header.Typeflag, header.Linkname, header.Size, body = tar.TypeReg, "", int64(len(data)), bytes.NewReader(data)
		}
	}
	if err := l.out.WriteHeader(header); err != nil {
		return err
	}
	if opaque {
		return l.mark(name, opaqueName)
	}
	_, err = io.Copy(l.out, body)
	return err
}

// hidesLower says whether an entry is a directory that replaced a lower one. gVisor gives new directories the
// same attribute, to save itself lookups. It looks only through real directories, and so follows no link on the host.
func (l *layerWriter) hidesLower(name string, header *tar.Header) (bool, error) {
	if header.Typeflag != tar.TypeDir || !l.merged[path.Dir(name)] {
		return false, nil
	}
	lower, err := os.Lstat(filepath.Join(l.root, name))
	if errors.Is(err, os.ErrNotExist) || err == nil && !lower.IsDir() {
		return false, nil
	}
	opaque := header.PAXRecords[opaqueRecord] == "y"
	l.merged[name] = !opaque
	return opaque, err
}

// portableRecords returns a file's extended attributes as other tars have them, without the overlay's own.
func portableRecords(records map[string]string) (map[string]string, error) {
	portable := map[string]string{}
	for key, value := range records {
		switch {
		case strings.HasPrefix(key, aclRecords):
			acl, err := base64.RawStdEncoding.DecodeString(value)
			if err != nil {
				return nil, fmt.Errorf("decode its ACL: %w", err)
			}
			portable[key] = string(acl)
		case strings.HasPrefix(key, xattrRecords) && !strings.HasPrefix(key, overlayRecords):
			portable[key] = value
		}
	}
	return portable, nil
}

func (l *layerWriter) remember(name string, header *tar.Header, body io.Reader) (err error) {
	if header.Typeflag == tar.TypeReg && header.Size <= l.room {
		l.room -= header.Size
		l.omitted[name], err = io.ReadAll(body)
	}
	return err
}

func (l *layerWriter) mark(dir, base string) error {
	return l.out.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: path.Join(dir, base)[1:]})
}

// Diff wakes a guest that sleeps.
func (b *gvisorSandbox) Diff(ctx context.Context, w io.Writer) error {
	if err := b.diff(ctx, w); err != nil {
		return fmt.Errorf("diff sandbox %s: %w", b.ID, err)
	}
	return nil
}

func (b *gvisorSandbox) diff(ctx context.Context, w io.Writer) error {
	b.Still.Lock()
	defer b.Still.Unlock()
	if err := b.wake(); err != nil {
		return err
	}
	root := b.runtime.roots.path(b.record.Root)
	omit, err := rootfs.OwnPaths(root, targets(b.record.Mounts))
	if err != nil {
		return err
	}
	layer := newLayerWriter(w, root, omit)
	if err := b.runtime.engine.export(ctx, b, layer); err != nil {
		return err
	}
	return layer.out.Close()
}

// throughPipe hands consume what produce has the sentry write.
func throughPipe(ctx context.Context, produce func(*os.File) error, consume func(io.Reader) error) error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	// Closing the pipe is what stops the sentry, which writes to it directly.
	defer context.AfterFunc(ctx, func() { _ = r.Close() })()
	produced := make(chan error, 1)
	go func() { produced <- errors.Join(produce(w), w.Close()) }()
	err = consume(r)
	_ = r.Close()
	if produceErr := <-produced; ctx.Err() != nil {
		return ctx.Err()
	} else if err == nil || produceErr != nil && errors.Is(err, io.ErrUnexpectedEOF) {
		return produceErr
	}
	return err
}
