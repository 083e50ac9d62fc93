package store

import (
	"context"
	"fmt"
	"path"
	"time"
)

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
