// Package source reads images from registries, OCI layouts, `docker save` archives and
// directories, and imports them into the store.
//
// A server opens images only through [Registries], which never reads a path. The CLI opens the
// others with [OpenLocal] and uploads the layers that the server lacks.
package source

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"unicode"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-rl/paddock/internal/image"
)

// A malformed reference or image gives image.ErrInvalid. Of the rest, only ErrUnavailable is worth a retry.
var (
	ErrNotFound    = errors.New("no such image")
	ErrLogin       = errors.New("the registry refused access")
	ErrNotAllowed  = errors.New("the registry is not allowed")
	ErrPlatform    = errors.New("the image is for another platform")
	ErrUnavailable = errors.New("the registry is unavailable")
)

const (
	// maxDocumentBytes bounds an index, a manifest or a config.
	maxDocumentBytes = 16 << 20
	maxIndexDepth    = 4
)

// Image is an image whose layers have not been read yet.
type Image struct {
	// Config has the image's ENV, WORKDIR, USER, SHELL, ENTRYPOINT and CMD, and no layers.
	Config image.Manifest
	// Layers are lowest first.
	Layers []Layer
}

// Layer is one layer of an Image.
type Layer struct {
	// Digest is what the image claims for the uncompressed tar: the key for image.FindLayer, and
	// what image.PutLayer must return.
	Digest string
	// Size is that of the stream that Open gives, or 0 if unknown.
	Size int64
	// Open streams the tar, perhaps compressed. It may be called again, and concurrently.
	Open func(context.Context) (io.ReadCloser, error)
}

// repository is where the parts of an OCI image lie. It verifies manifests against their digests.
type repository interface {
	manifest(ctx context.Context, digest v1.Hash) ([]byte, error)
	blob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error)
}

// resolve follows an index or a manifest to the image for arch.
func resolve(ctx context.Context, repo repository, document []byte, arch string) (*Image, error) {
	for range maxIndexDepth {
		index, err := v1.ParseIndexManifest(bytes.NewReader(document))
		if err != nil {
			return nil, invalid("its manifest is malformed: %v", err)
		}
		if index.Manifests == nil {
			return fromManifest(ctx, repo, document, arch)
		}
		chosen, err := choose(index.Manifests, arch)
		if err != nil {
			return nil, err
		}
		if document, err = repo.manifest(ctx, chosen.Digest); err != nil {
			return nil, err
		}
	}
	return nil, invalid("its indexes are nested more than %d deep", maxIndexDepth-1)
}

// choose prefers the variant that every CPU of the architecture runs, and then the first.
func choose(entries []v1.Descriptor, arch string) (v1.Descriptor, error) {
	var fitting, unmarked []v1.Descriptor
	var others []string
	for _, entry := range entries {
		switch p := entry.Platform; {
		case p == nil:
			unmarked = append(unmarked, entry)
		case fits(p.OS, p.Architecture, arch):
			fitting = append(fitting, entry)
		case p.OS != "unknown": // which marks an attestation
			others = append(others, p.String())
		}
	}
	slices.SortStableFunc(fitting, func(a, b v1.Descriptor) int { return cmp.Compare(a.Platform.Variant, b.Platform.Variant) })
	if all := slices.Concat(fitting, unmarked); len(all) > 0 {
		return all[0], nil
	}
	return v1.Descriptor{}, wrongPlatform(strings.Join(others, ", "), arch)
}

func fits(os, architecture, arch string) bool {
	switch architecture {
	case "x86_64":
		architecture = "amd64"
	case "aarch64":
		architecture = "arm64"
	}
	// Some builders leave both empty.
	return (os == "" || os == "linux") && (architecture == "" || architecture == cmp.Or(arch, runtime.GOARCH))
}

func wrongPlatform(has, arch string) error {
	return fmt.Errorf("%w: it has %.300q, and needs to be built for linux/%s", ErrPlatform, has, cmp.Or(arch, runtime.GOARCH))
}

func fromManifest(ctx context.Context, repo repository, document []byte, arch string) (*Image, error) {
	m, err := v1.ParseManifest(bytes.NewReader(document))
	switch {
	case err != nil:
		return nil, invalid("its manifest is malformed: %v", err)
	case m.SchemaVersion != 2:
		return nil, invalid("its manifest has schema version %d, and only 2 is supported: push it again with a current tool", m.SchemaVersion)
	case !m.Config.MediaType.IsConfig():
		return nil, invalid("it is an artifact of type %.100q, not a container image", m.Config.MediaType)
	}
	config, err := readVerified(ctx, repo, m.Config.Digest)
	if err != nil {
		return nil, err
	}
	layers := make([]Layer, len(m.Layers))
	for i, layer := range m.Layers {
		// A layer's `urls` are passed over: they would lead past the list of allowed registries.
		layers[i] = Layer{Size: layer.Size, Open: func(ctx context.Context) (io.ReadCloser, error) { return repo.blob(ctx, layer.Digest) }}
	}
	return fromConfig(config, layers, arch)
}

// fromConfig gives the layers their digests.
func fromConfig(document []byte, layers []Layer, arch string) (*Image, error) {
	file, err := v1.ParseConfigFile(bytes.NewReader(document))
	switch {
	case err != nil:
		return nil, invalid("its config is malformed: %v", err)
	case !fits(file.OS, file.Architecture, arch):
		return nil, wrongPlatform(file.OS+"/"+file.Architecture, arch)
	case len(file.RootFS.DiffIDs) != len(layers):
		return nil, invalid("it has %d layers, and its config lists %d", len(layers), len(file.RootFS.DiffIDs))
	}
	c := file.Config
	img := &Image{Layers: layers, Config: image.Manifest{
		// To Docker, a name without a value is a variable that is not set.
		Env:  slices.DeleteFunc(c.Env, func(variable string) bool { return strings.Index(variable, "=") < 1 }),
		User: c.User, WorkDir: c.WorkingDir, Shell: c.Shell, Entrypoint: c.Entrypoint, Cmd: c.Cmd,
	}}
	// What can be refused is refused before any layer is read.
	draft := img.Config
	for i, digest := range file.RootFS.DiffIDs {
		layers[i].Digest = digest.String()
		draft.Layers = append(draft.Layers, image.Layer{Digest: digest.String(), Size: layers[i].Size})
	}
	if err := draft.Validate(); err != nil {
		return nil, err
	}
	return img, nil
}

// readDocument reads and closes r.
func readDocument(r io.ReadCloser) ([]byte, error) {
	defer r.Close()
	document, err := io.ReadAll(io.LimitReader(r, maxDocumentBytes+1))
	if len(document) > maxDocumentBytes {
		return nil, invalid("a manifest or config is past the limit of %d bytes", maxDocumentBytes)
	}
	return document, err
}

// readVerified reads a manifest or a config from a blob, and checks it against its digest.
func readVerified(ctx context.Context, repo repository, digest v1.Hash) ([]byte, error) {
	r, err := repo.blob(ctx, digest)
	if err != nil {
		return nil, err
	}
	document, err := readDocument(r)
	if err != nil {
		return nil, err
	}
	if got, _, err := v1.SHA256(bytes.NewReader(document)); err != nil || got != digest {
		return nil, invalid("its part %s has the digest %s", digest, got)
	}
	return document, nil
}

// invalid keeps what an image's author wrote from reaching a terminal as anything but text.
func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", image.ErrInvalid, plain(fmt.Sprintf(format, args...)))
}

func plain(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, fmt.Sprintf("%.500s", text))
}
