package ledger

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
)

// Outcome is how the last build of some content ended. It has Digest or Error.
type Outcome struct {
	Version int        `json:"version"`
	Tenant  string     `json:"tenant"`
	Digest  string     `json:"digest,omitempty"`
	Error   *api.Error `json:"error,omitempty"`
	// Log is the end of the build's log, for those who waited at other allocators.
	Log     string    `json:"log,omitempty"`
	EndedAt time.Time `json:"ended_at"`
	// Index is higher for a later outcome, and 0 if there has been none.
	Index uint64 `json:"-"`
}

// Builds lets allocators share builds: their locks, their outcomes and the cache of their steps.
type Builds struct{ kv *client }

// Outcome returns the last outcome for a build's key.
func (bs *Builds) Outcome(ctx context.Context, tenant, key string) (Outcome, error) {
	record, err := get[Outcome](ctx, bs.kv, keyOf(buildsDir, tenant, key))
	record.value.Index = record.index
	return record.value, err
}

// SetOutcome records how a build ended.
func (bs *Builds) SetOutcome(ctx context.Context, tenant, key string, outcome Outcome) error {
	outcome.Version, outcome.Tenant, outcome.EndedAt = Version, tenant, time.Now().UTC()
	return set(ctx, bs.kv, keyOf(buildsDir, tenant, key), outcome)
}

// SweepOutcomes deletes the outcomes from before cutoff.
func (bs *Builds) SweepOutcomes(ctx context.Context, cutoff time.Time) error {
	return removeIf(ctx, bs.kv, buildsDir, func(record Outcome) bool { return record.EndedAt.Before(cutoff) })
}

// BuildLock is one allocator's interest in a build, and perhaps its right to run it. Both lapse
// within 20 s of the allocator's death. A holder that is cut off from Consul is not told, so a
// build must be safe to run twice.
//
// Callers poll it. Blocking queries would need one connection for each of thousands of builds.
type BuildLock struct {
	kv           *client
	dir, session string
	stop         context.CancelFunc
	renewing     sync.WaitGroup
}

// Await declares an interest in the build of a key. The caller must call Close.
func (bs *Builds) Await(ctx context.Context, tenant, key string) (*BuildLock, error) {
	session, err := bs.kv.createSession(ctx, "paddock build")
	if err != nil {
		return nil, err
	}
	b := &BuildLock{kv: bs.kv, dir: keyOf(locksDir, tenant, key) + "/", session: session}
	alive, stop := context.WithCancel(context.WithoutCancel(ctx))
	b.stop = stop
	b.renewing.Go(func() { b.renew(alive) })
	joined, err := b.acquire(ctx, "waiting/"+session)
	if !joined {
		b.Close()
		return nil, errors.Join(errors.New("join the build's queue in Consul"), err)
	}
	return b, nil
}

func (b *BuildLock) renew(ctx context.Context) {
	for clock.Sleep(ctx, sessionTTL/4) == nil {
		call, cancel := context.WithTimeout(ctx, sessionTTL/2)
		_, _, _ = b.kv.consul.Session().Renew(b.session, writeOptions(call)) // The next try may still be in time.
		cancel()
	}
}

func (b *BuildLock) acquire(ctx context.Context, name string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	won, _, err := b.kv.consul.KV().Acquire(&consul.KVPair{Key: b.dir + name, Session: b.session}, writeOptions(ctx))
	if err != nil {
		return false, fmt.Errorf("reach Consul: %w", err)
	}
	return won, nil
}

func (b *BuildLock) holders(ctx context.Context, prefix string) (held []*consul.KVPair, err error) {
	result := b.kv.reads.do(ctx, []*consul.KVTxnOp{{Verb: consul.KVGetTree, Key: b.dir + prefix}})
	for key, pair := range result.found {
		if strings.HasPrefix(key, b.dir+prefix) {
			held = append(held, pair)
		}
	}
	return held, result.err
}

// Try takes the lock if it is free. While it is not, Try writes nothing.
func (b *BuildLock) Try(ctx context.Context) (bool, error) {
	held, err := b.holders(ctx, "lock")
	if err != nil {
		return false, err
	}
	if len(held) > 0 && held[0].Session != "" {
		return held[0].Session == b.session, nil
	}
	return b.acquire(ctx, "lock")
}

// Awaited says whether anybody else has an interest in the build.
func (b *BuildLock) Awaited(ctx context.Context) (bool, error) {
	waiting, err := b.holders(ctx, "waiting/")
	for _, pair := range waiting {
		if !strings.HasSuffix(pair.Key, b.session) {
			return true, nil
		}
	}
	return false, err
}

// Close gives up the interest and the lock.
func (b *BuildLock) Close() {
	b.stop()
	b.renewing.Wait()
	b.kv.destroySession(b.session, callTimeout)
}

// Step is an entry of the cache of build steps.
type Step struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	// Digest is that of the manifest that the step led to.
	Digest string    `json:"digest"`
	UsedAt time.Time `json:"used_at"`
}

// Step returns the entry for a step's key, or ErrNotFound.
func (bs *Builds) Step(ctx context.Context, tenant, key string) (Step, error) {
	return find[Step](ctx, bs.kv, keyOf(stepsDir, tenant, key), "step "+key)
}

// SetStep writes an entry, as used now.
func (bs *Builds) SetStep(ctx context.Context, tenant, key, digest string) error {
	return set(ctx, bs.kv, keyOf(stepsDir, tenant, key), Step{Version: Version, Tenant: tenant, Digest: digest, UsedAt: time.Now().UTC()})
}

// AgeSteps deletes the entries that were last used before cutoff, and calls each for the others.
func (bs *Builds) AgeSteps(ctx context.Context, cutoff time.Time, each func(Step)) error {
	return scan(ctx, bs.kv, stepsDir, func(record stored[Step]) error {
		if record.value.UsedAt.Before(cutoff) {
			// One that was used just now has changed, and stays.
			if gone, err := bs.kv.write(ctx, remove(record)); gone || err != nil {
				return err
			}
		}
		each(record.value)
		return nil
	})
}
