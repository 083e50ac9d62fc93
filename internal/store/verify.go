package store

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"sync"
	"time"
)

const (
	// rememberedBlobs bounds what a Store knows to be sound: some 64 GiB of snapshots, in about 25 MB.
	rememberedBlobs = 1 << 17
	// fingerprintedBytes is the largest blob whose writer remembers it as sound. Any chunk of a snapshot fits.
	fingerprintedBytes = 4 << 20
)

// Verify makes a blob young again, as [Store.Keep] does, and makes sure that all of it can be read.
// It returns the errors of [Store.Get]. A caller that has the content can then put it again.
//
// A blob is decoded and hashed only if this Store has not written or verified the very object that
// lies there now. The object's fingerprint tells: a bucket has it ready, and a file is read for it.
func (s *Store) Verify(ctx context.Context, digest string) error {
	name, err := s.locate(ctx, digest)
	if err != nil {
		return err
	}
	fingerprint, err := s.backend.touchAndFingerprint(ctx, name)
	if err != nil {
		return blobError(digest, err)
	}
	if s.sound.has(digest, fingerprint) {
		return nil
	}
	if err := s.readWhole(ctx, digest); err != nil {
		return err
	}
	s.sound.add(digest, fingerprint)
	return nil
}

func (s *Store) readWhole(ctx context.Context, digest string) error {
	r, err := s.Get(ctx, digest)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, r)
	return errors.Join(err, r.Close())
}

// noteWritten remembers the fingerprint of a small blob that was just committed from f, so that Verify need not decode it.
func (s *Store) noteWritten(blob Blob, f *os.File) {
	if blob.Size > fingerprintedBytes {
		return
	}
	if fingerprint, err := s.backend.expectedFingerprint(io.NewSectionReader(f, 0, 2*fingerprintedBytes)); err == nil {
		s.sound.add(blob.Digest, fingerprint)
	}
}

// soundBlobs has the fingerprints of objects that were sound, by digest. Its zero value is empty.
type soundBlobs struct {
	mu           sync.Mutex
	fingerprints map[string]string
}

func (b *soundBlobs) has(digest, fingerprint string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return fingerprint != "" && b.fingerprints[digest] == fingerprint
}

// add makes room by forgetting a blob at random.
func (b *soundBlobs) add(digest, fingerprint string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.fingerprints == nil {
		b.fingerprints = map[string]string{}
	}
	for other := range b.fingerprints {
		if len(b.fingerprints) < rememberedBlobs {
			break
		}
		delete(b.fingerprints, other)
	}
	b.fingerprints[digest] = fingerprint
}

func (b *soundBlobs) remove(digest string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.fingerprints, digest)
}

// A layer is too large to verify each time that a template shares it. So a reader that finds a blob
// damaged leaves a report in the store, and Keep reads the blobs that have one. Whoever has the
// content, in whichever process, is then told to put it again. The report alone decides nothing,
// since the damage may have been in one transfer, or may have been mended since.
const (
	damagedPrefix = "damaged/"
	reportVersion = 1
)

func reportName(digest string) string { return damagedPrefix + strings.TrimPrefix(digest, "sha256:") }

// noteFailure follows every failed read of a blob.
func (s *Store) noteFailure(ctx context.Context, digest string, failure error) {
	if !errors.Is(failure, ErrCorrupt) {
		return
	}
	s.sound.remove(digest)
	_ = s.writeJSON(ctx, reportName(digest), map[string]int{"version": reportVersion}) // the next reader tries again
}

// checkReport reads a blob that was reported as damaged, and withdraws the report if it is sound.
func (s *Store) checkReport(ctx context.Context, digest string) error {
	report, err := s.backend.open(ctx, reportName(digest), -1)
	if errors.Is(err, ErrNotFound) {
		return nil
	} else if err != nil {
		return blobError(digest, err)
	}
	_ = report.Close() // that it exists is all that it says
	began := time.Now()
	if err := s.readWhole(ctx, digest); err != nil {
		return err
	}
	_, _ = s.backend.expire(ctx, reportName(digest), began) // one that stays costs another read
	return nil
}
