package source

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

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
