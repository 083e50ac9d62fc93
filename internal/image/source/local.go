package source

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/paddock-rl/paddock/internal/image"
)

// IsLocal says whether a reference is for [OpenLocal].
func IsLocal(reference string) bool {
	kind, _, found := strings.Cut(reference, ":")
	return found && (kind == "oci" || kind == "docker-archive" || kind == "rootfs")
}

// OpenLocal opens an image on this machine, for nodes of the architecture arch (default: this
// program's). The reference is one of these, where NAME picks one image out of several:
//
//	oci:DIR[:NAME]              an OCI layout
//	docker-archive:FILE[:NAME]  the output of `docker save`, also when compressed
//	rootfs:DIR                  a root's files, which are read once here to learn their digest
//
// Errors wrap ErrNotFound, ErrPlatform or image.ErrInvalid where so.
func OpenLocal(ctx context.Context, reference, arch string) (*Image, error) {
	img, err := openLocal(ctx, reference, arch)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", reference, err)
	}
	return img, nil
}

func openLocal(ctx context.Context, reference, arch string) (*Image, error) {
	kind, path, _ := strings.Cut(reference, ":")
	if !IsLocal(reference) || path == "" {
		return nil, invalid("give oci:DIR, docker-archive:FILE or rootfs:DIR")
	}
	name := ""
	info, err := os.Stat(path)
	if err != nil && kind != "rootfs" {
		path, name, _ = strings.Cut(path, ":")
		info, err = os.Stat(path)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%w: %s does not exist", ErrNotFound, path)
	case err != nil:
		return nil, err
	case kind == "docker-archive" && !info.Mode().IsRegular():
		return nil, invalid("%s is not a regular file", path)
	case kind == "docker-archive":
		return archive(path).image(ctx, name, arch)
	case !info.IsDir():
		return nil, invalid("%s is not a directory", path)
	case kind == "oci":
		return openLayout(ctx, path, name, arch)
	}
	return openRoot(ctx, path)
}

func openRoot(ctx context.Context, dir string) (*Image, error) {
	r := image.TarDir(dir)
	defer r.Close()
	hash := sha256.New()
	size, err := io.Copy(hash, cancellable{ctx, r})
	if err != nil {
		return nil, err
	}
	return &Image{Layers: []Layer{{
		Digest: fmt.Sprintf("sha256:%x", hash.Sum(nil)),
		Size:   size,
		Open:   func(context.Context) (io.ReadCloser, error) { return image.TarDir(dir), nil },
	}}}, nil
}

type cancellable struct {
	ctx context.Context
	r   io.Reader
}

func (c cancellable) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.r.Read(p)
}

// pick returns the index of the one image that has a name which matches, or of the only image.
func pick(names [][]string, want string, matches func(name string) bool) (int, error) {
	var all []string
	for i, aliases := range names {
		for _, name := range aliases {
			if want != "" && matches(name) {
				return i, nil
			}
			all = append(all, name)
		}
	}
	switch {
	case want != "" || len(names) == 0:
		return 0, fmt.Errorf("%w: none is named %q among %.200q", ErrNotFound, want, all)
	case len(names) > 1:
		return 0, invalid("it holds %d images: add a colon and one of the names %q", len(names), all)
	}
	return 0, nil
}

const nameAnnotation = "org.opencontainers.image.ref.name"

func openLayout(ctx context.Context, dir, name, arch string) (*Image, error) {
	f, err := os.Open(filepath.Join(dir, "index.json"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, invalid("it has no index.json, so it is no OCI layout: for a root's files, use rootfs:")
	} else if err != nil {
		return nil, err
	}
	document, err := readDocument(f)
	if err != nil {
		return nil, err
	}
	index, err := v1.ParseIndexManifest(bytes.NewReader(document))
	if err != nil {
		return nil, invalid("its index.json is malformed: %v", err)
	}
	// Entries of one name are one image's platforms.
	var names [][]string
	var images [][]v1.Descriptor
	for _, entry := range index.Manifests {
		own := entry.Annotations[nameAnnotation]
		i := slices.IndexFunc(names, func(aliases []string) bool { return aliases[0] == own })
		if i < 0 {
			i, names, images = len(names), append(names, []string{own}), append(images, nil)
		}
		images[i] = append(images[i], entry)
	}
	i, err := pick(names, name, func(own string) bool { return own == name })
	if err != nil {
		return nil, err
	}
	chosen, err := choose(images[i], arch)
	if err != nil {
		return nil, err
	}
	repo := layoutRepository(dir)
	if document, err = repo.manifest(ctx, chosen.Digest); err != nil {
		return nil, err
	}
	return resolve(ctx, repo, document, arch)
}

type layoutRepository layout.Path

func (l layoutRepository) manifest(ctx context.Context, digest v1.Hash) ([]byte, error) {
	return readVerified(ctx, l, digest)
}

func (l layoutRepository) blob(_ context.Context, digest v1.Hash) (io.ReadCloser, error) {
	r, err := layout.Path(l).Blob(digest)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, invalid("the layout lacks its part %s: export it again", digest)
	}
	return r, err
}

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
