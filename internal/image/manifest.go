// Package image turns file systems into templates in the store, and templates into the directories
// from which a node makes a sandbox's root.
//
// A template is a [Manifest] and the layers that it lists. A layer is a tar in OCI's format, named
// by the digest of its uncompressed bytes, so that every template that has it shares one copy
// however it arrived. Layers are untrusted: the same rules examine them on the way into the store
// and on the way out. Package source reads images from registries and from Docker's formats.
package image

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/internal/store"
)

// ErrInvalid means that a layer or manifest is malformed, leads outside its root or is past a limit.
// Trying again does not help.
var ErrInvalid = errors.New("invalid image")

// Version is the format of the manifests that this build writes and reads.
const Version = 1

// Manifest is a template. Its digest in the store is the template's digest, so equal manifests must
// always encode alike: a new field goes at the end, and is left out when empty.
type Manifest struct {
	// Version may be left 0 for Save to fill in.
	Version int `json:"version"`
	// Layers are lowest first.
	Layers []Layer `json:"layers,omitempty"`
	// Env holds NAME=value.
	Env []string `json:"env,omitempty"`
	// User, WorkDir, Shell, Entrypoint and Cmd mean what they mean in a Dockerfile.
	User       string   `json:"user,omitempty"`
	WorkDir    string   `json:"workdir,omitempty"`
	Shell      []string `json:"shell,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	// Start is a command that is left running in every sandbox, and Ready one that succeeds once
	// the sandbox can be used.
	Start               string `json:"start,omitempty"`
	Ready               string `json:"ready,omitempty"`
	ReadyTimeoutSeconds int    `json:"ready_timeout_seconds,omitempty"`
}

// Layer names an uncompressed tar in the store.
type Layer struct {
	// Digest is what OCI calls the diff ID.
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
}

// Blobs returns the digests that the manifest refers to. Its own is not among them.
func (m Manifest) Blobs() []string {
	digests := make([]string, len(m.Layers))
	for i, layer := range m.Layers {
		digests[i] = layer.Digest
	}
	slices.Sort(digests)
	return slices.Compact(digests)
}

// Validate returns an ErrInvalid that names what is wrong with the manifest, if anything.
func (m Manifest) Validate() error {
	if m.Version != 0 && m.Version != Version {
		return invalid("the manifest has version %d and this build knows only %d", m.Version, Version)
	}
	if len(m.Layers) > MaxLayers {
		return invalid("it has %d layers, and the limit is %d", len(m.Layers), MaxLayers)
	}
	var total int64
	for i, layer := range m.Layers {
		if err := store.CheckDigest(layer.Digest); err != nil {
			return invalid("layer %d: %v", i+1, err)
		}
		if layer.Size < 0 || layer.Size > MaxLayerBytes {
			return invalid("layer %d has %d bytes, and the limit is %d", i+1, layer.Size, int64(MaxLayerBytes))
		}
		total += layer.Size
	}
	if total > MaxImageBytes {
		return invalid("its layers have %d bytes, and the limit is %d", total, int64(MaxImageBytes))
	}
	for field, values := range map[string][]string{
		"env": m.Env, "user": {m.User}, "workdir": {m.WorkDir}, "shell": m.Shell,
		"entrypoint": m.Entrypoint, "cmd": m.Cmd, "start": {m.Start}, "ready": {m.Ready},
	} {
		if slices.ContainsFunc(values, func(v string) bool { return !utf8.ValidString(v) || strings.Contains(v, "\x00") }) {
			return invalid("%s must be UTF-8 with no NUL", field)
		}
	}
	for _, variable := range m.Env {
		if strings.Index(variable, "=") < 1 {
			return invalid("env has %.80q, which is not NAME=value", variable)
		}
	}
	if m.ReadyTimeoutSeconds < 0 {
		return invalid("ready_timeout_seconds must not be negative")
	}
	return nil
}

// Save stores the manifest and returns the template's digest. It first makes sure that the layers
// are in the store (else store.ErrNotFound) and fit together (else ErrInvalid), and makes them
// young, so that they are not collected before the caller has recorded the digest.
func (m Manifest) Save(ctx context.Context, s *store.Store) (digest string, err error) {
	if err := m.Validate(); err != nil {
		return "", err
	}
	m.Version = Version
	encoded, err := json.Marshal(m)
	if err != nil {
		return "", err
	}
	if len(encoded) > MaxManifestBytes {
		return "", invalid("its manifest has %d bytes, and the limit is %d", len(encoded), MaxManifestBytes)
	}
	if err := checkStack(ctx, s, m.Layers); err != nil {
		return "", err
	}
	blob, err := s.Put(ctx, bytes.NewReader(encoded))
	return blob.Digest, err
}

// Load reads a template's manifest. Its errors wrap those of [store.Store.Get], or ErrInvalid.
func Load(ctx context.Context, s *store.Store, digest string) (Manifest, error) {
	encoded, err := readManifest(ctx, s, digest)
	if err != nil {
		return Manifest{}, err
	}
	return decodeManifest(encoded, digest)
}

func readManifest(ctx context.Context, s *store.Store, digest string) ([]byte, error) {
	r, err := s.Get(ctx, digest)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(io.LimitReader(r, MaxManifestBytes+1))
}

func decodeManifest(encoded []byte, digest string) (Manifest, error) {
	var m Manifest
	if fmt.Sprintf("sha256:%x", sha256.Sum256(encoded)) != digest || json.Unmarshal(encoded, &m) != nil || m.Version == 0 {
		return Manifest{}, invalid("blob %s is not a template's manifest", digest)
	}
	if err := m.Validate(); err != nil {
		return Manifest{}, err
	}
	// A field from a newer build may change what the template means, so it is not passed over.
	strict := json.NewDecoder(bytes.NewReader(encoded))
	strict.DisallowUnknownFields()
	if err := strict.Decode(new(Manifest)); err != nil {
		return Manifest{}, invalid("manifest %s: %v: use the Paddock that wrote it, or a newer one", digest, err)
	}
	return m, nil
}

func (m Manifest) clone() Manifest {
	m.Layers = slices.Clone(m.Layers)
	for _, list := range []*[]string{&m.Env, &m.Shell, &m.Entrypoint, &m.Cmd} {
		*list = slices.Clone(*list)
	}
	return m
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// The limits of an image. Sizes are uncompressed.
const (
	MaxLayers        = 256
	MaxImageBytes    = 128 << 30
	MaxManifestBytes = 1 << 20
	// MaxLayerBytes holds for a layer's tar, and for its files with their holes filled.
	MaxLayerBytes = 64 << 30
	// MaxLayerEntries counts a layer's entries, and the directories that they imply.
	MaxLayerEntries = 2_000_000
)

const (
	// The kernel's limits.
	maxPathBytes = 4095
	maxNameBytes = 255
	maxLinkHops  = 40
	maxOwner     = 1<<32 - 2

	// maxTreeBytes bounds the names, link targets and directory xattrs that are held in memory.
	maxTreeBytes = 256 << 20
	// maxPaddingBytes bounds what follows the end of a tar.
	maxPaddingBytes = 16 << 20
	// maxWindowBytes is the most that the zstd program grants a frame unless told otherwise.
	maxWindowBytes = 128 << 20
)
