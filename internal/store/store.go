// Package store keeps content-addressed blobs in a directory or an S3-compatible bucket.
//
// A blob is named by the SHA-256 of its plain content, and lies compressed and, if the store has
// keys, encrypted. So its name depends on neither, and a layer's name is its OCI diff ID.
// Any number of processes may share a store.
//
// A blob's age is the time since it was last put, kept or verified. [Store.Collect] spares young blobs, so a
// caller makes a blob young before it records a reference to it.
package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

var (
	// ErrNotFound means that the store has no blob of that digest.
	ErrNotFound = errors.New("not in the store")
	// ErrCorrupt means that a blob is not what its digest says. Putting its content again mends it.
	ErrCorrupt = errors.New("corrupt in the store")
	// ErrNoSpace means that a disk is full, or a quota is used up.
	ErrNoSpace = errors.New("out of disk space")
	// ErrKey means that an encryption key is missing or wrong.
	ErrKey = errors.New("encryption key is not usable")
)

const (
	formatVersion = 1
	markerName    = "paddock-store.json"
	blobPrefix    = "blobs/"
)

// backend is where objects lie. Its methods return ErrNotFound for a name that it lacks.
type backend interface {
	// spool returns an empty file in which to prepare an object. discard disposes of it.
	spool() (*os.File, error)
	discard(*os.File)
	// commit makes the spooled file durable under name, all at once, in place of any other.
	commit(ctx context.Context, f *os.File, name string) error
	// open reads the first length bytes of an object, or all if length is negative.
	open(ctx context.Context, name string, length int64) (io.ReadCloser, error)
	// touch makes an object young again.
	touch(ctx context.Context, name string) error
	// touchAndFingerprint also returns a text that changes with the object's bytes, or "" if it has none.
	touchAndFingerprint(ctx context.Context, name string) (string, error)
	// expectedFingerprint is what that text will most likely be for a small object with these bytes.
	expectedFingerprint(object io.Reader) (string, error)
	// list calls each for every object under blobPrefix. It may overlook a touch.
	list(ctx context.Context, each func(name string, size int64, modified time.Time) error) error
	// expire removes an object, unless it was committed or touched after cutoff.
	expire(ctx context.Context, name string, cutoff time.Time) (removed bool, err error)
	// sweep removes the remains of writes that were given up before cutoff.
	sweep(ctx context.Context, cutoff time.Time) (removed int, err error)
	// entries lists what lies directly in a folder, given with its last slash, and starts with prefix.
	// The name of a folder ends with a slash.
	entries(ctx context.Context, folder, prefix string) ([]string, error)
	// removeFolder removes all that is in a folder.
	removeFolder(ctx context.Context, folder string) error
	close() error
}

// Store is a set of blobs. It is safe for concurrent use.
type Store struct {
	backend backend
	keys    *keyring // nil if new blobs are not encrypted
	lazy    bool
	checked atomic.Bool
	sound   soundBlobs
}

// Blob describes a stored blob.
type Blob struct {
	// Digest is "sha256:" and 64 hex digits.
	Digest string
	// Size is that of the plain content.
	Size int64
	// Tag is what the last writer noted about the content; see [Writer.Commit].
	Tag byte
}

// Option changes how a store is opened.
type Option func(*Store)

// Lazy puts off Open's calls to the bucket and to Vault until the store is first used, so that
// a node can start, and serve what it has cached, while they are down.
func Lazy() Option {
	return func(s *Store) { s.lazy = true }
}

// Open opens the store at location, and starts one if there is none. The location is a directory,
// as a path or a file:// URL, or s3://BUCKET[/PREFIX] with these optional query parameters:
//
//	endpoint        the URL of a service other than AWS
//	region          default: the AWS SDK's, else us-east-1
//	profile         a profile in the AWS SDK's files
//	use_path_style  default: true with an endpoint
//	anonymous       true to sign no request
//	instance_role   true to let the AWS SDK ask EC2's metadata service for credentials
//
// Credentials come from the AWS SDK's usual variables and files.
func Open(ctx context.Context, location string, options ...Option) (*Store, error) {
	b, err := openBackend(ctx, location)
	if err != nil {
		return nil, fmt.Errorf("open the store: %w", noSpace(err))
	}
	s := &Store{backend: b}
	for _, option := range options {
		option(s)
	}
	if s.lazy {
		return s, nil
	}
	err = s.check(ctx)
	if err == nil && s.keys != nil {
		_, err = s.keys.current(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, b.close())
	}
	return s, nil
}

// CheckLocation returns an error unless location has a form that Open takes. It touches nothing.
func CheckLocation(location string) error {
	_, err := parseLocation(location)
	return err
}

// parseLocation gives a plain path as a URL with no scheme.
func parseLocation(location string) (*url.URL, error) {
	if location == "" {
		return nil, errors.New("no location is set: give a directory or s3://BUCKET")
	}
	if !strings.Contains(location, "://") {
		return &url.URL{Path: location}, nil
	}
	u, err := url.Parse(location)
	switch {
	case err != nil:
		// The outer error repeats the URL, which may hold a password.
		return nil, fmt.Errorf("the location is not a URL: %w", errors.Unwrap(err))
	case u.User != nil:
		return nil, errors.New("credentials do not belong in the location: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	case u.Scheme == "s3" && u.Host != "", u.Scheme == "file" && u.Host == "" && u.Path != "" && u.RawQuery == "":
		return u, nil
	}
	return nil, fmt.Errorf("location %q is not supported: give a directory, file:///PATH or s3://BUCKET", location)
}

func openBackend(ctx context.Context, location string) (backend, error) {
	u, err := parseLocation(location)
	if err != nil {
		return nil, err
	}
	if u.Scheme == "s3" {
		return openBucket(ctx, u)
	}
	return openDirectory(u.Path)
}

// Close releases the store's connections. Readers and writers must be done first.
func (s *Store) Close() error {
	return s.backend.close()
}

// check makes sure, once, that the store is of a format that this build knows.
func (s *Store) check(ctx context.Context) error {
	if s.checked.Load() {
		return nil
	}
	err := s.readMarker(ctx)
	if errors.Is(err, ErrNotFound) {
		err = s.writeJSON(ctx, markerName, map[string]int{"version": formatVersion})
	}
	if err != nil {
		return fmt.Errorf("open the store: %w", noSpace(err))
	}
	s.checked.Store(true)
	return nil
}

func (s *Store) readMarker(ctx context.Context) error {
	r, err := s.backend.open(ctx, markerName, -1)
	if err != nil {
		return err
	}
	defer r.Close()
	var marker struct{ Version int }
	if err := json.NewDecoder(io.LimitReader(r, 4096)).Decode(&marker); err != nil {
		return fmt.Errorf("read %s: %w", markerName, err)
	}
	if marker.Version != formatVersion {
		return fmt.Errorf("it has format %d and this build reads only %d: use the Paddock that wrote it, or a newer one", marker.Version, formatVersion)
	}
	return nil
}

// writeJSON writes a small object that is not a blob.
func (s *Store) writeJSON(ctx context.Context, name string, value any) error {
	return s.writeObject(ctx, name, func(w io.Writer) error { return json.NewEncoder(w).Encode(value) })
}

// writeObject stores what write writes under name, all at once.
func (s *Store) writeObject(ctx context.Context, name string, write func(io.Writer) error) error {
	f, err := s.backend.spool()
	if err != nil {
		return err
	}
	defer s.backend.discard(f)
	if err := write(f); err != nil {
		return err
	}
	return s.backend.commit(ctx, f, name)
}

// Keep describes a blob and makes it young again, as putting it would, without reading its content.
// Call it before referring to a blob that was put long ago. It returns ErrNotFound if there is none,
// and ErrCorrupt if its header is damaged, or if a reader has found damage that is still there.
func (s *Store) Keep(ctx context.Context, digest string) (Blob, error) {
	name, err := s.locate(ctx, digest)
	if err != nil {
		return Blob{}, err
	}
	if err := s.backend.touch(ctx, name); err != nil {
		return Blob{}, blobError(digest, err)
	}
	r, err := s.backend.open(ctx, name, maxHeaderBytes)
	if err != nil {
		return Blob{}, blobError(digest, err)
	}
	defer r.Close()
	src := &source{ctx: ctx, r: r}
	h, err := readHeader(src)
	if err != nil {
		return Blob{}, blobError(digest, src.blame(err))
	}
	if err := s.checkReport(ctx, digest); err != nil {
		return Blob{}, err
	}
	return Blob{Digest: digest, Size: h.size, Tag: h.tag}, nil
}

// locate returns a blob's name in the backend, once the store is ready for use.
func (s *Store) locate(ctx context.Context, digest string) (string, error) {
	if err := CheckDigest(digest); err != nil {
		return "", fmt.Errorf("%w: %w", ErrNotFound, err)
	}
	return objectName(digest), s.check(ctx)
}

// CheckDigest returns an error unless digest has the form of a blob's name.
func CheckDigest(digest string) error {
	hex, ok := strings.CutPrefix(digest, "sha256:")
	if !ok || len(hex) != 64 || strings.Trim(hex, "0123456789abcdef") != "" {
		return fmt.Errorf("%.80q is not a digest, which is sha256: and 64 lower-case hex digits", digest)
	}
	return nil
}

func objectName(digest string) string {
	hex := strings.TrimPrefix(digest, "sha256:")
	return blobPrefix + hex[:2] + "/" + hex
}

func blobError(digest string, err error) error {
	return fmt.Errorf("blob %s: %w", digest, noSpace(err))
}

func noSpace(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("the store is %w: %w", ErrNoSpace, err)
	}
	return err
}

// Collected says what [Store.Collect] removed.
type Collected struct {
	Blobs int
	// Bytes is the room that those blobs took.
	Bytes int64
	// Temporaries counts the remains of writes that never finished.
	Temporaries int
}

// Collect removes the blobs whose digests are not in referenced, but spares those that were put or
// kept within minAge. That must be longer than any write takes from its first blob until its
// reference shows in referenced, plus any skew between clocks: hours, in production.
//
// A directory is locked against a blob being put or kept just as it is removed. A bucket cannot be,
// so there a blob that had been garbage for minAge can be lost within that one round trip.
func (s *Store) Collect(ctx context.Context, referenced map[string]bool, minAge time.Duration) (Collected, error) {
	var done Collected
	if minAge < 0 {
		return done, fmt.Errorf("collect blobs: the minimum age %v is negative", minAge)
	}
	if err := s.check(ctx); err != nil {
		return done, err
	}
	cutoff := time.Now().Add(-minAge)
	err := s.backend.list(ctx, func(name string, size int64, modified time.Time) error {
		digest := "sha256:" + path.Base(name)
		isBlob := CheckDigest(digest) == nil && objectName(digest) == name
		if !isBlob || referenced[digest] || modified.After(cutoff) {
			return nil
		}
		removed, err := s.backend.expire(ctx, name, cutoff)
		if removed {
			done.Blobs++
			done.Bytes += size
		}
		return err
	})
	if err == nil {
		done.Temporaries, err = s.backend.sweep(ctx, cutoff)
	}
	if err != nil {
		return done, fmt.Errorf("collect blobs: %w", err)
	}
	return done, nil
}

// Marks tell one store from another. Each is an object of its own outside blobPrefix, so that writers
// never race, collection never removes one, and a whole copy of a store has them too.
const (
	markPrefix  = "marks/"
	markVersion = 1
)

var markID = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

type mark struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
}

func markName(id string) string { return markPrefix + id + ".json" }

func (s *Store) checkMark(ctx context.Context, id string) error {
	if !markID.MatchString(id) {
		return fmt.Errorf("%.80q is not the id of a store's mark", id)
	}
	return s.check(ctx)
}

// Mark leaves a mark in the store for good.
func (s *Store) Mark(ctx context.Context, id string) error {
	if err := s.checkMark(ctx, id); err != nil {
		return err
	}
	if err := s.writeJSON(ctx, markName(id), mark{markVersion, id}); err != nil {
		return fmt.Errorf("mark the store: %w", noSpace(err))
	}
	return nil
}

// Marked says whether the store has a mark.
func (s *Store) Marked(ctx context.Context, id string) (bool, error) {
	if err := s.checkMark(ctx, id); err != nil {
		return false, err
	}
	r, err := s.backend.open(ctx, markName(id), -1)
	if errors.Is(err, ErrNotFound) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("read the store's %s: %w", markName(id), err)
	}
	defer r.Close()
	var found mark
	if err := json.NewDecoder(io.LimitReader(r, 4096)).Decode(&found); err != nil {
		return false, fmt.Errorf("read the store's %s: %w", markName(id), err)
	}
	if found.Version != markVersion {
		return false, fmt.Errorf("the store's %s has version %d and this build reads only %d: upgrade it", markName(id), found.Version, markVersion)
	}
	return found.ID == id, nil
}
