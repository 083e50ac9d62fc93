package ledger

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	consul "github.com/hashicorp/consul/api"
)

// Leader elects one allocator.
type Leader struct{ kv *client }

// Run waits for the allocators' lock and then runs work, whose context ends when the lock is lost.
// It returns when that happens, Consul fails or ctx is done, and after work has returned.
// Two leaders can overlap for a moment, so work must be safe to do twice.
func (l *Leader) Run(ctx context.Context, work func(context.Context)) error {
	session, err := l.kv.createSession(ctx, "paddock allocator")
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	var working sync.WaitGroup
	defer func() {
		stop()
		working.Wait()
		l.kv.destroySession(session, time.Second)
	}()
	var index uint64
	for leading := false; ; {
		var holder string
		if holder, index, err = l.contend(ctx, session, index); err != nil {
			return fmt.Errorf("contend for the lock %s: %w", leaderKey, err)
		}
		if leading && holder != session {
			return errors.New("another allocator has taken the lead")
		}
		if !leading && holder == session {
			leading = true
			working.Go(func() { work(ctx) })
		}
	}
}

// contend renews the session, waits a while for the lock to change from index, and takes it if it is free.
func (l *Leader) contend(ctx context.Context, session string, index uint64) (holder string, next uint64, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	entry, _, err := l.kv.consul.Session().Renew(session, writeOptions(ctx))
	if err != nil {
		return "", 0, err
	}
	if entry == nil {
		return "", 0, errors.New("the session has expired")
	}
	query := options(ctx)
	query.WaitIndex, query.WaitTime = index, sessionTTL/3
	pair, meta, err := l.kv.consul.KV().Get(leaderKey, query)
	if err != nil {
		return "", 0, err
	}
	if pair != nil && pair.Session != "" {
		return pair.Session, meta.LastIndex, nil
	}
	won, _, err := l.kv.consul.KV().Acquire(&consul.KVPair{Key: leaderKey, Session: session}, writeOptions(ctx))
	if !won {
		// Another has won, or the lock's delay of a millisecond is not over: look again at once.
		return "", 0, err
	}
	return session, meta.LastIndex, nil
}
