package ledger

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// ErrOtherStore says that a program's store is not the one that the rest of the cluster uses.
var ErrOtherStore = errors.New("not the cluster's store")

// Marks is the part of a blob store that writes and finds the marks that identify it.
type Marks interface {
	Mark(ctx context.Context, id string) error
	Marked(ctx context.Context, id string) (bool, error)
}

// storeRecord names the mark that the cluster's store has. The rest helps an operator to find that store.
type storeRecord struct {
	Version  int       `json:"version"`
	Mark     string    `json:"mark"`
	Location string    `json:"location"`
	Host     string    `json:"host"`
	MarkedAt time.Time `json:"marked_at"`
}

// Store tells the cluster's blob store from any other.
type Store struct{ kv *client }

// Check returns ErrOtherStore unless the store at location is the cluster's. The first store to be
// checked becomes that. Any other error leaves the question open.
func (s *Store) Check(ctx context.Context, store Marks, location string) error {
	record, err := get[storeRecord](ctx, s.kv, storeKey)
	for err == nil && !record.exists() {
		host, _ := os.Hostname() // it is only a hint
		own := storeRecord{Version: Version, Mark: api.NewID(), Location: location, Host: host, MarkedAt: time.Now().UTC()}
		// The mark comes first, so that the record never names one that no store has.
		if err = store.Mark(ctx, own.Mark); err == nil {
			_, err = s.kv.write(ctx, put(storeKey, 0, own))
		}
		if err == nil {
			record, err = get[storeRecord](ctx, s.kv, storeKey)
		}
	}
	if err != nil {
		return err
	}
	cluster := record.value
	if marked, err := store.Marked(ctx, cluster.Mark); marked || err != nil {
		return err
	}
	return fmt.Errorf("%s is %w: it lacks the mark %s, which host %s put into %s. "+
		"Give every node and allocator the same bucket, or a directory that they all mount. "+
		"To move a store, copy all of it; to start anew with another, run `consul kv delete %s`",
		location, ErrOtherStore, cluster.Mark, cluster.Host, cluster.Location, storeKey)
}
