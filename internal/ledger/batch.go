package ledger

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	consul "github.com/hashicorp/consul/api"
)

// maxBatchDelay is the longest that a batch waits for the one before, so that a stuck call holds up only its own batch.
const maxBatchDelay = 25 * time.Millisecond

// batcher merges the transactions of concurrent callers into one, which costs Consul little more than any one of them.
// A lone caller does not wait. Callers that arrive while a batch is under way go into the next one.
//
// Each caller's outcome is what it would have been alone. A batch is sent after all its calls began, so no read is
// stale. No call in a batch touches a key that another changes, so a condition that fails is its own caller's.
type batcher struct {
	client *consul.Client

	mu sync.Mutex
	// open is the batch that takes more calls, if any. lastDone is closed when the newest batch is over.
	open     *batch
	lastDone chan struct{}
}

// batch is guarded by batcher.mu while it is open. Once it is sealed, only its callers field changes, under that lock.
type batch struct {
	calls []*call
	// changed has each key of the calls, and says whether one changes it.
	changed    map[string]bool
	ops, bytes int
	sealed     chan struct{}
	// callers counts those who still wait. The last to leave cancels the batch, which ends its goroutine.
	callers int
	cancel  context.CancelFunc
}

type call struct {
	ctx  context.Context
	ops  []*consul.KVTxnOp
	done chan outcome
}

type outcome struct {
	ok bool
	// found has what the whole batch read, by key. It is shared, and must not be changed.
	found map[string]*consul.KVPair
	err   error
}

// do runs ops as one transaction.
func (b *batcher) do(ctx context.Context, ops []*consul.KVTxnOp) outcome {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	c := &call{ctx: ctx, ops: ops, done: make(chan outcome, 1)}
	defer b.leave(b.join(c))
	select {
	case result := <-c.done:
		return result
	case <-ctx.Done():
		return outcome{err: fmt.Errorf("reach Consul: %w", ctx.Err())}
	}
}

func changes(op *consul.KVTxnOp) bool {
	return !slices.Contains([]consul.KVOp{consul.KVGet, consul.KVGetTree, consul.KVCheckIndex, consul.KVCheckNotExists}, op.Verb)
}

func (b *batcher) join(c *call) *batch {
	ops, bytes := len(c.ops), 0
	for _, op := range c.ops {
		bytes += len(op.Key) + len(op.Value)
		if op.Verb == consul.KVDeleteTree {
			ops = maxOps // it changes keys that it does not name, so it goes alone
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if t := b.open; t != nil && (t.ops+ops > maxOps || t.bytes+bytes > maxTxnBytes || t.clashes(c)) {
		b.seal(t)
	}
	if b.open == nil {
		b.start(context.WithoutCancel(c.ctx))
	}
	t := b.open
	t.calls = append(t.calls, c)
	t.callers++
	t.ops += ops
	t.bytes += bytes
	for _, op := range c.ops {
		t.changed[op.Key] = t.changed[op.Key] || changes(op)
	}
	if t.ops >= maxOps {
		b.seal(t)
	}
	return t
}

func (t *batch) clashes(c *call) bool {
	return slices.ContainsFunc(c.ops, func(op *consul.KVTxnOp) bool {
		changed, has := t.changed[op.Key]
		return changed || has && changes(op)
	})
}

func (b *batcher) leave(t *batch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	t.callers--
	if t.callers == 0 {
		b.seal(t)
		t.cancel()
	}
}

// seal closes a batch to more calls, so that it is sent. b.mu must be held. It is safe to repeat.
func (b *batcher) seal(t *batch) {
	if b.open == t {
		b.open = nil
		close(t.sealed)
	}
}

// start opens a batch, and sends it once it is sealed or the one before is over. b.mu must be held.
func (b *batcher) start(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	t := &batch{changed: map[string]bool{}, sealed: make(chan struct{}), cancel: cancel}
	before, done := b.lastDone, make(chan struct{})
	b.open, b.lastDone = t, done
	go func() {
		defer close(done)
		if before != nil {
			select {
			case <-before:
			case <-t.sealed:
			case <-time.After(maxBatchDelay):
			}
		}
		b.mu.Lock()
		b.seal(t)
		b.mu.Unlock()
		for calls := t.calls; len(calls) > 0; {
			calls = b.send(ctx, calls)
		}
	}()
}

// send answers calls, except those that were rolled back for another's sake. It returns those.
func (b *batcher) send(ctx context.Context, calls []*call) (again []*call) {
	calls = slices.DeleteFunc(calls, func(c *call) bool { return c.ctx.Err() != nil })
	var ops consul.TxnOps
	var owners []*call
	asked := map[string]bool{}
	for _, c := range calls {
		for _, op := range c.ops {
			if op.Verb == consul.KVGetTree {
				if asked[op.Key] {
					continue
				}
				asked[op.Key] = true
			}
			ops = append(ops, &consul.TxnOp{KV: op})
			owners = append(owners, c)
		}
	}
	result := outcome{ok: true}
	if len(ops) > 0 {
		ok, reply, _, err := b.client.Txn().Txn(ops, options(ctx))
		if err == nil && !ok {
			again = refuse(calls, owners, reply.Errors)
			if len(again) < len(calls) {
				return again
			}
			err = errors.New("it refused a transaction, and named no operation")
		}
		if err != nil {
			result = outcome{err: fmt.Errorf("reach Consul: %w", err)}
		} else if len(asked) > 0 {
			result.found = make(map[string]*consul.KVPair, len(reply.Results))
			for _, r := range reply.Results {
				result.found[r.KV.Key] = r.KV
			}
		}
	}
	for _, c := range calls {
		c.done <- result
	}
	return nil
}

// refuse answers the calls whose operations failed, and returns the others. owners has each operation's call.
func refuse(calls, owners []*call, failures consul.TxnErrors) (others []*call) {
	refused := map[*call]error{}
	for _, failure := range failures {
		if failure.OpIndex < 0 || failure.OpIndex >= len(owners) {
			continue
		}
		c := owners[failure.OpIndex]
		err := refused[c]
		// Consul reports this like a lost race, which callers would try again for ever.
		if strings.Contains(failure.What, "Permission denied") {
			err = fmt.Errorf("the Consul token needs write access to the keys under %s: %s", root, failure.What)
		}
		refused[c] = err
	}
	for _, c := range calls {
		if err, is := refused[c]; is {
			c.done <- outcome{err: err}
		} else {
			others = append(others, c)
		}
	}
	return others
}
