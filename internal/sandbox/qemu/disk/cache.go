// Package disk makes a microVM's disks: read-only images of layers, and blank writable ones.
//
// A snapshot's memory holds block numbers of its images, and may be restored on any node. So an image's
// bytes depend on nothing but what its layers hold, and this package writes them itself.
package disk

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Format changes whenever the same layers would give other bytes, which no older snapshot survives.
	Format = 1
	// MaxImages is how many disks a root may take. Each layer has its own, which all roots share, but for
	// the last disk: that has all the layers that are left.
	MaxImages = 16
	// MaxLayers is how many layers init can name in one mount.
	MaxLayers = 256

	sweepEvery = time.Minute
	lockPoll   = 20 * time.Millisecond
)

// A cache's directory holds, for each image:
//
//	KEY.json    a record, which is empty until the image is whole and on disk. Who makes or removes the image locks it
//	KEY.erofs   the image
//	KEY.part    the image while it is written
const (
	recordSuffix = ".json"
	imageSuffix  = ".erofs"
	partSuffix   = ".part"
)

type record struct {
	Format int     `json:"format"`
	Layers []layer `json:"layers"`
	Digest string  `json:"digest"`
}

// layer tells a directory from a later one of the same name. What it holds must never change.
type layer struct {
	// Path is bytes, as JSON would mend a name that is not UTF-8.
	Path    []byte `json:"path"`
	Inode   uint64 `json:"inode"`
	Changed int64  `json:"changed"`
}

func identify(path string) (layer, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return layer{}, err
	}
	var st unix.Stat_t
	if err := unix.Stat(path+"/.", &st); err != nil {
		return layer{}, fmt.Errorf("open layer %q: %w", path, err)
	}
	return layer{Path: []byte(path), Inode: st.Ino, Changed: st.Ctim.Nano()}, nil
}

func (l layer) gone() bool {
	now, err := identify(string(l.Path))
	if err != nil {
		return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
	}
	return now.Inode != l.Inode || now.Changed != l.Changed
}

// Image is an EROFS file system whose directories 0, 1 and so on are layers, lowest first.
type Image struct {
	// File is open for reading, and stays good when the cache removes it. Any user who is handed it may
	// open it again through /proc/self/fd.
	File *os.File
	// Digest is the SHA-256 of the image, in hex.
	Digest string
}

// Images are the disks of one root, lowest first.
type Images []Image

// Close closes every file.
func (images Images) Close() (err error) {
	for _, image := range images {
		err = errors.Join(err, image.File.Close())
	}
	return err
}

// Digests must be equal where a snapshot is taken and where it is restored.
func (images Images) Digests() []string {
	digests := make([]string, len(images))
	for i, image := range images {
		digests[i] = image.Digest
	}
	return digests
}

// Cache keeps each image for as long as its layers last. It is safe for concurrent use, and several
// processes may share its directory.
type Cache struct {
	dir string

	mu    sync.Mutex
	swept time.Time
}

// OpenCache makes dir if need be, and sweeps it.
func OpenCache(dir string) (*Cache, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	c := &Cache{dir: dir}
	return c, c.Sweep()
}

// Open returns the images of a root whose layers are given lowest first, and makes those that are
// missing. The caller closes them.
func (c *Cache) Open(ctx context.Context, paths []string) (Images, error) {
	if len(paths) > MaxLayers {
		return nil, fmt.Errorf("the root has %d layers, and at most %d can be mounted: merge some", len(paths), MaxLayers)
	}
	var layers []layer
	for i, path := range paths {
		// The higher of two equal layers hides all of the lower.
		if !slices.Contains(paths[i+1:], path) {
			l, err := identify(path)
			if err != nil {
				return nil, err
			}
			layers = append(layers, l)
		}
	}
	c.sweepIfOlder(sweepEvery)
	var images Images
	for len(layers) > 0 {
		n := 1
		if len(images) == MaxImages-1 {
			n = len(layers)
		}
		image, err := c.open(ctx, layers[:n])
		if err != nil {
			_ = images.Close()
			return nil, fmt.Errorf("make a disk of layer %q: %w", layers[0].Path, err)
		}
		images, layers = append(images, image), layers[n:]
	}
	return images, nil
}

func (c *Cache) open(ctx context.Context, layers []layer) (Image, error) {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %v", Format, layers))
	base := filepath.Join(c.dir, hex.EncodeToString(sum[:16]))
	if image, ok := openWhole(base); ok {
		return image, nil
	}
	held, err := awaitLock(ctx, base+recordSuffix)
	if err != nil {
		return Image{}, err
	}
	defer func() { _ = held.Close() }()
	if image, ok := openWhole(base); ok {
		return image, nil
	}
	c.sweepIfOlder(time.Second)
	if err := build(ctx, base, layers, held); err != nil {
		_ = remove(base)
		return Image{}, err
	}
	if image, ok := openWhole(base); ok {
		return image, nil
	}
	return Image{}, errors.New("its image vanished from the cache")
}

// openWhole needs no lock: an image gets its name only when it is whole.
func openWhole(base string) (Image, bool) {
	r, ok := readRecord(base)
	if !ok {
		return Image{}, false
	}
	f, err := os.Open(base + imageSuffix)
	return Image{File: f, Digest: r.Digest}, err == nil
}

func readRecord(base string) (r record, ok bool) {
	data, err := os.ReadFile(base + recordSuffix)
	return r, err == nil && json.Unmarshal(data, &r) == nil
}

func build(ctx context.Context, base string, layers []layer, recordFile *os.File) error {
	if err := recordFile.Truncate(0); err != nil {
		return err
	}
	part, err := os.OpenFile(base+partSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = part.Close() }()
	var dirs []string
	for _, l := range layers {
		dirs = append(dirs, string(l.Path))
	}
	hash := sha256.New()
	if err := writeImage(ctx, io.MultiWriter(part, hash), dirs); err != nil {
		return err
	}
	if slices.ContainsFunc(layers, layer.gone) {
		return errors.New("the layer was changed or removed meanwhile")
	}
	if err := errors.Join(part.Chmod(0o444), part.Sync()); err != nil {
		return err
	}
	if err := os.Rename(part.Name(), base+imageSuffix); err != nil {
		return err
	}
	return json.NewEncoder(recordFile).Encode(record{Format: Format, Layers: layers, Digest: hex.EncodeToString(hash.Sum(nil))})
}

// remove needs the lock, which goes last.
func remove(base string) error {
	for _, suffix := range []string{partSuffix, imageSuffix, recordSuffix} {
		if err := os.Remove(base + suffix); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// Sweep removes the images whose layers have gone, those of an older Format, and what a crash left
// half made. Open does so too, once a minute and before it makes an image.
func (c *Cache) Sweep() error {
	c.mu.Lock()
	c.swept = time.Now()
	c.mu.Unlock()
	entries, err := os.ReadDir(c.dir)
	for _, entry := range entries {
		key, ok := strings.CutSuffix(entry.Name(), recordSuffix)
		base := filepath.Join(c.dir, key)
		if !ok || wanted(base) {
			continue
		}
		held, lockErr := tryLock(base + recordSuffix)
		if held != nil {
			if !wanted(base) {
				lockErr = remove(base)
			}
			_ = held.Close()
		}
		err = errors.Join(err, lockErr)
	}
	return err
}

func wanted(base string) bool {
	r, ok := readRecord(base)
	return ok && (r.Format > Format || r.Format == Format && !slices.ContainsFunc(r.Layers, layer.gone))
}

func (c *Cache) sweepIfOlder(age time.Duration) {
	c.mu.Lock()
	due := time.Since(c.swept) >= age
	c.mu.Unlock()
	if due {
		_ = c.Sweep() // What is left costs only room, and the next sweep tries again.
	}
}

// awaitLock polls, since nothing can interrupt a flock that waits.
func awaitLock(ctx context.Context, path string) (*os.File, error) {
	for {
		if held, err := tryLock(path); held != nil || err != nil {
			return held, err
		}
		select {
		case <-time.After(lockPoll):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// tryLock makes the file if need be. It returns nil if another has the lock, or has just removed the
// file. Closing the file gives the lock up.
func tryLock(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	if err = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		err = unix.Fstat(int(f.Fd()), &st)
	}
	if err == nil && st.Nlink > 0 {
		return f, nil
	}
	_ = f.Close()
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil, nil
	}
	return nil, err
}
