package store

import (
	"context"
	"errors"
	"strings"
	"time"
)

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
