package source

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
)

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
