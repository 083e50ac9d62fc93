package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
)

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
