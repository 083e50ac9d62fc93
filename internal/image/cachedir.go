package image

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A cache's directory holds:
//
//	format-1             an empty file, whose name gives the version
//	layers/KEY/root/     a layer's files
//	layers/KEY/record    a record, made read-only once the files have reached the disk
//	templates/HEX        a manifest, last modified when it was last used
//	tmp/                 what is half made or half removed
//
// Nothing waits for the disk. A rename guards against the death of the process. Against that of
// the machine, a layer of an earlier boot is believed only if it is marked as flushed.
const (
	formatPrefix = "format-"
	formatName   = formatPrefix + "1"
	layersDir    = "layers"
	templatesDir = "templates"
	tempDir      = "tmp"
	rootName     = "root"
	recordName   = "record"

	flushedMode = 0o400
	// flushAfter is when the kernel will have written most of a layer anyway.
	flushAfter = 40 * time.Second
)

type record struct {
	Bytes int64  `json:"bytes"`
	Boot  string `json:"boot"`
}

// ownKey names a layer that unpacks alike on any others.
func ownKey(layer Layer) string {
	return strings.TrimPrefix(layer.Digest, "sha256:")
}

// stackKey names the last of layers, as it unpacks on just those before it. Its length differs
// from that of an ownKey, so that no layer's content can be chosen to match it.
func stackKey(layers []Layer) string {
	h := sha256.New()
	for _, layer := range layers {
		h.Write([]byte(layer.Digest))
	}
	return "s" + hex.EncodeToString(h.Sum(nil))
}

func (c *Cache) layerDir(key string) string {
	return filepath.Join(c.dir, layersDir, key)
}

func (c *Cache) manifestPath(digest string) string {
	return filepath.Join(c.dir, templatesDir, strings.TrimPrefix(digest, "sha256:"))
}

func (c *Cache) writeRecord(dir string, layer *unpacked) error {
	encoded, err := json.Marshal(record{Bytes: layer.bytes, Boot: c.boot})
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, recordName), encoded, 0o600)
}

func (c *Cache) writeFile(path string, content []byte) error {
	temp := filepath.Join(c.dir, tempDir, rand.Text())
	defer c.remove(temp)
	if err := os.WriteFile(temp, content, 0o600); err != nil {
		return err
	}
	return os.Rename(temp, path)
}

// load reads the directory, and removes what cannot be trusted. An error of reading proves
// nothing about a file, and sandboxes may be running on its layer, so that is returned.
func (c *Cache) load() error {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	c.boot = strings.TrimSpace(string(boot))
	if err := c.prepare(); err != nil {
		return err
	}
	for _, part := range []struct {
		dir  string
		load func(name string) (sound bool, err error)
	}{
		{tempDir, func(string) (bool, error) { return false, nil }},
		{layersDir, c.loadLayer},
		{templatesDir, c.loadTemplate},
	} {
		dir := filepath.Join(c.dir, part.dir)
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		entries, err := os.ReadDir(dir)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			sound, err := part.load(entry.Name())
			if err != nil && !isMisshapen(err) {
				return err
			}
			if !sound {
				if err := os.RemoveAll(filepath.Join(dir, entry.Name())); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// prepare makes sure that the directory is a cache, and closed to other users, who could otherwise
// run an image's setuid programs.
func (c *Cache) prepare() error {
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return err
	}
	format := filepath.Join(c.dir, formatName)
	if _, err := os.Stat(format); errors.Is(err, fs.ErrNotExist) {
		entries, err := os.ReadDir(c.dir)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if name := entry.Name(); name == layersDir || name == templatesDir || name == tempDir || strings.HasPrefix(name, formatPrefix) {
				return fmt.Errorf("it holds %q but is no cache of %s: give an empty directory, or empty this one once no sandbox runs", name, formatName)
			}
		}
		if err := os.WriteFile(format, nil, 0o600); err != nil {
			return err
		}
	} else if err != nil {
		return err
	}
	if err := os.Chown(c.dir, os.Geteuid(), os.Getegid()); err != nil {
		return err
	}
	// What is made in the directory would inherit a default ACL, and show it to guests.
	if err := unix.Removexattr(c.dir, "system.posix_acl_default"); err != nil && !errors.Is(err, unix.ENODATA) && !errors.Is(err, unix.ENOTSUP) {
		return err
	}
	return os.Chmod(c.dir, 0o700)
}

func (c *Cache) loadLayer(key string) (bool, error) {
	var r record
	encoded, info, err := readWithInfo(filepath.Join(c.layerDir(key), recordName))
	if err != nil || json.Unmarshal(encoded, &r) != nil {
		return false, err
	}
	layer := &unpacked{key: key, bytes: r.Bytes, flushed: info.Mode().Perm() == flushedMode}
	if _, err := os.Stat(filepath.Join(c.layerDir(key), rootName)); err != nil || !layer.flushed && r.Boot != c.boot {
		return false, err
	}
	c.layers[key] = layer
	c.bytes += layer.bytes
	return true, nil
}

func (c *Cache) loadTemplate(name string) (bool, error) {
	digest := "sha256:" + name
	encoded, info, err := readWithInfo(c.manifestPath(digest))
	if err != nil {
		return false, err
	}
	m, err := decodeManifest(encoded, digest)
	if err != nil {
		return false, nil //nolint:nilerr // it is damaged
	}
	t := &template{digest: digest, manifest: m, layers: make([]*unpacked, len(m.Layers)), used: info.ModTime(), ready: true}
	for i := range m.Layers {
		if !c.hold(t, i) {
			c.forget(t)
			return false, nil
		}
	}
	t.paths = c.paths(t.layers)
	c.templates[digest] = t
	return true, nil
}

func readWithInfo(path string) ([]byte, fs.FileInfo, error) {
	content, readErr := os.ReadFile(path)
	info, statErr := os.Stat(path)
	return content, info, cmp.Or(readErr, statErr)
}

// isMisshapen says whether an error shows that an entry lacks a file, or has one of the wrong type.
func isMisshapen(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EISDIR)
}

// flushLater sees to it that the layers now in the cache get flushed. c.mu is held.
func (c *Cache) flushLater() {
	if c.flushing || c.ctx.Err() != nil {
		return
	}
	c.flushing = true
	c.workers.Go(func() {
		select {
		case <-c.ctx.Done():
		case <-time.After(flushAfter):
			if err := c.flush(); err != nil {
				c.logger.Warn("could not flush the image cache; a reboot will drop its newest layers", "error", err)
			}
		}
	})
}

func (c *Cache) flush() error {
	var waiting []*unpacked
	c.mu.Lock()
	c.flushing = false
	for _, layer := range c.layers {
		if !layer.flushed {
			waiting = append(waiting, layer)
		}
	}
	c.mu.Unlock()
	if len(waiting) == 0 {
		return nil
	}
	dir, err := os.Open(c.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := unix.Syncfs(int(dir.Fd())); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, layer := range waiting {
		// It may have been evicted since, and even unpacked again.
		if c.layers[layer.key] == layer {
			if err := os.Chmod(filepath.Join(c.layerDir(layer.key), recordName), flushedMode); err != nil {
				return err
			}
			layer.flushed = true
		}
	}
	return nil
}
