// Package keylock lets one call at a time work for a key.
package keylock

import (
	"context"
	"errors"
	"sync"
)

// ErrOtherPurpose says that the key is locked by a call that has another purpose.
var ErrOtherPurpose = errors.New("the key is in use for something else")

// Locks has a lock for each key. The zero value is ready for use.
type Locks[K comparable] struct{ held sync.Map }

type holder struct {
	purpose string
	done    chan struct{}
}

// Lock waits until key is free and takes it. It waits only for a holder with the same purpose.
func (l *Locks[K]) Lock(ctx context.Context, key K, purpose string) (unlock func(), err error) {
	own := holder{purpose, make(chan struct{})}
	for {
		other, busy := l.held.LoadOrStore(key, own)
		if !busy {
			return func() {
				l.held.Delete(key)
				close(own.done)
			}, nil
		}
		if other.(holder).purpose != purpose {
			return nil, ErrOtherPurpose
		}
		select {
		case <-other.(holder).done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Locked reports whether a call has key.
func (l *Locks[K]) Locked(key K) bool {
	_, busy := l.held.Load(key)
	return busy
}
