package source

import (
	"archive/tar"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/paddock-rl/paddock/internal/image"
)

// maxAliases bounds the links by which an archive lists a layer twice.
const maxAliases = 8

// archive is the path of what `docker save` wrote. The library's reader is not used, as it takes
// all layers to be compressed like the first, and then reads them all before it yields one.
type archive string

func (a archive) image(ctx context.Context, want, arch string) (*Image, error) {
	document, err := a.read(ctx, "manifest.json")
	if err != nil {
		return nil, err
	}
	var images tarball.Manifest
	if err := json.Unmarshal(document, &images); err != nil {
		return nil, invalid("its manifest.json is malformed: %v", err)
	}
	names := make([][]string, len(images))
	for i, img := range images {
		names[i] = img.RepoTags
	}
	i, err := pick(names, want, func(tag string) bool { return fullName(tag) == fullName(want) })
	if err != nil {
		return nil, err
	}
	config, err := a.read(ctx, images[i].Config)
	if err != nil {
		return nil, err
	}
	var layers []Layer
	for _, member := range images[i].Layers {
		layers = append(layers, Layer{Open: func(ctx context.Context) (io.ReadCloser, error) { return a.open(ctx, member) }})
	}
	return fromConfig(config, layers, arch)
}

func fullName(tag string) string {
	if parsed, err := name.NewTag(tag); err == nil {
		return parsed.Name()
	}
	return tag
}

func (a archive) read(ctx context.Context, member string) ([]byte, error) {
	r, err := a.open(ctx, member)
	if err != nil {
		return nil, err
	}
	return readDocument(r)
}

// open streams a member. Links are followed only to other members.
func (a archive) open(ctx context.Context, name string) (io.ReadCloser, error) {
	for range maxAliases {
		m, err := a.scan(ctx)
		if err != nil {
			return nil, err
		}
		h, err := m.find(name)
		if err == nil && h.Typeflag != tar.TypeSymlink && h.Typeflag != tar.TypeLink {
			return m, nil
		}
		if err := errors.Join(err, m.Close()); err != nil {
			return nil, err
		}
		name = h.Linkname
		if h.Typeflag == tar.TypeSymlink {
			name = path.Join(path.Dir(h.Name), h.Linkname)
		}
	}
	return nil, invalid("its member %q is a loop of links", name)
}

// members reads an archive from its start.
type members struct {
	tar   *tar.Reader
	file  *os.File
	plain io.ReadCloser // nil if the file is not compressed
}

func (a archive) scan(ctx context.Context) (*members, error) {
	f, err := os.Open(string(a))
	if err != nil {
		return nil, err
	}
	// A plain tar is read straight from the file, so that members are skipped by seeking.
	if _, err := tar.NewReader(io.NewSectionReader(f, 0, 1<<20)).Next(); err == nil {
		return &members{tar: tar.NewReader(f), file: f}, nil
	}
	plain, err := image.Decompress(cancellable{ctx, f})
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return &members{tar: tar.NewReader(plain), file: f, plain: plain}, nil
}

func (m *members) find(name string) (*tar.Header, error) {
	for {
		h, err := m.tar.Next()
		if errors.Is(err, io.EOF) {
			return nil, invalid("it has no member %q: give the output of `docker save`, not of `docker export`", name)
		} else if err != nil {
			return nil, damaged(err)
		}
		if path.Clean(h.Name) == path.Clean(name) {
			return h, nil
		}
	}
}

func (m *members) Read(p []byte) (int, error) {
	n, err := m.tar.Read(p)
	return n, damaged(err)
}

func (m *members) Close() error {
	if m.plain == nil {
		return m.file.Close()
	}
	return errors.Join(m.plain.Close(), m.file.Close())
}

func damaged(err error) error {
	if errors.Is(err, tar.ErrHeader) || errors.Is(err, io.ErrUnexpectedEOF) {
		return invalid("the archive is not a whole tar: %v", err)
	}
	return err
}
