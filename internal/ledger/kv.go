package ledger

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	consul "github.com/hashicorp/consul/api"
)

// Version is the format of the records that this program writes, and the newest that it reads.
const Version = 1

const (
	// suffix ends every record's key. Batches are read by prefix, so no key may begin another.
	suffix = "="

	// A transaction has at most 64 operations, and 512 KiB once its values are in base64.
	maxOps      = 64
	maxTxnBytes = 360 << 10
)

// client is the connection to Consul that all parts share. Concurrent transactions are sent in batches.
type client struct {
	consul        *consul.Client
	reads, writes *batcher
}

// keyOf returns the key of the record that parts name under dir.
func keyOf(dir string, parts ...string) string {
	escaped := make([]string, len(parts))
	for i, part := range parts {
		escaped[i] = url.QueryEscape(part)
	}
	return dir + strings.Join(escaped, "/") + suffix
}

// options asks for consistent reads. A leader that has just been elected answers any other kind
// before it has replayed its log, and a lease that is missing then would be killed.
func options(ctx context.Context) *consul.QueryOptions {
	return (&consul.QueryOptions{RequireConsistent: true}).WithContext(ctx)
}

// stored is a record and the index that a check-and-set on it needs. Index 0 means that there is none.
type stored[T any] struct {
	value T
	key   string
	index uint64
}

func (s stored[T]) exists() bool { return s.index != 0 }

// ownHead begins every record that this program writes. The version of such a record is known without parsing it twice.
var ownHead = fmt.Appendf(nil, `{"version":%d,`, Version)

func decode[T any](pair *consul.KVPair) (stored[T], error) {
	record := stored[T]{key: pair.Key, index: pair.ModifyIndex}
	var head struct {
		Version int `json:"version"`
	}
	var err error
	if bytes.HasPrefix(pair.Value, ownHead) {
		head.Version = Version
	} else {
		err = json.Unmarshal(pair.Value, &head)
	}
	if err == nil && head.Version > Version {
		return record, fmt.Errorf("the Consul key %s has version %d, not %d: %w", pair.Key, head.Version, Version, ErrNewer)
	}
	if err == nil {
		err = json.Unmarshal(pair.Value, &record.value)
	}
	if err != nil {
		return record, fmt.Errorf("the Consul key %s is damaged; delete it: %w", pair.Key, err)
	}
	if head.Version < 1 {
		return record, fmt.Errorf("the Consul key %s has no version; delete it", pair.Key)
	}
	return record, nil
}

// read returns one entry for each key, in order. Up to maxOps keys are read at one instant.
func read[T any](ctx context.Context, c *client, keys ...string) ([]stored[T], error) {
	records := make([]stored[T], 0, len(keys))
	for batch := range slices.Chunk(keys, maxOps) {
		ops := make([]*consul.KVTxnOp, len(batch))
		for i, key := range batch {
			// Unlike get, get-tree does not fail the transaction when a key is missing.
			ops[i] = &consul.KVTxnOp{Verb: consul.KVGetTree, Key: key}
		}
		result := c.reads.do(ctx, ops)
		if !result.ok {
			return nil, cmp.Or(result.err, fmt.Errorf("reach Consul: it refused to read %s", batch[0]))
		}
		for _, key := range batch {
			record := stored[T]{key: key}
			if pair := result.found[key]; pair != nil {
				var err error
				if record, err = decode[T](pair); err != nil {
					return nil, err
				}
			}
			records = append(records, record)
		}
	}
	return records, nil
}

func get[T any](ctx context.Context, c *client, key string) (stored[T], error) {
	records, err := read[T](ctx, c, key)
	if err != nil {
		return stored[T]{}, err
	}
	return records[0], nil
}

// find returns the record at key, or an ErrNotFound that calls it name.
func find[T any](ctx context.Context, c *client, key, name string) (T, error) {
	record, err := get[T](ctx, c, key)
	if err == nil && !record.exists() {
		err = fmt.Errorf("%s: %w", name, ErrNotFound)
	}
	return record.value, err
}

// keys lists the keys under dir, in order.
func (c *client) keys(ctx context.Context, dir string) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	keys, _, err := c.consul.KV().Keys(dir, "", options(ctx))
	if err != nil {
		return nil, fmt.Errorf("reach Consul: %w", err)
	}
	keys = slices.DeleteFunc(keys, func(key string) bool { return !strings.HasSuffix(key, suffix) })
	slices.Sort(keys)
	return keys, nil
}

// scan calls each for every record under dir, holding one batch of them at a time.
func scan[T any](ctx context.Context, c *client, dir string, each func(stored[T]) error) error {
	return scanExcept(ctx, c, dir, func(string) bool { return false }, each)
}

// scanExcept is scan for a directory of ids. It does not read the records of those that skip picks.
func scanExcept[T any](ctx context.Context, c *client, dir string, skip func(id string) bool, each func(stored[T]) error) error {
	keys, err := c.keys(ctx, dir)
	if err != nil {
		return err
	}
	return visit(ctx, c, slices.DeleteFunc(keys, func(key string) bool { return skip(idOf(dir, key)) }), each)
}

func idOf(dir, key string) string { return strings.TrimSuffix(strings.TrimPrefix(key, dir), suffix) }

// keysOf returns the key of each of ids under dir.
func keysOf(dir string, ids []string) []string {
	keys := make([]string, len(ids))
	for i, id := range ids {
		keys[i] = keyOf(dir, id)
	}
	return keys
}

// visit calls each for those of keys that have a record.
func visit[T any](ctx context.Context, c *client, keys []string, each func(stored[T]) error) error {
	for batch := range slices.Chunk(keys, maxOps) {
		records, err := read[T](ctx, c, batch...)
		if err != nil {
			return err
		}
		for _, record := range records {
			if !record.exists() {
				continue
			}
			if err := each(record); err != nil {
				return err
			}
		}
	}
	return nil
}

// follow reads all of a small directory, with a blocking query unless after is 0.
func follow[T any](ctx context.Context, c *client, dir string, after uint64) (records []T, index uint64, err error) {
	timeout := callTimeout
	if after != 0 {
		timeout += blockFor
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	query := options(ctx)
	query.WaitIndex, query.WaitTime = after, blockFor
	pairs, meta, err := c.consul.KV().List(dir, query)
	if err != nil {
		return nil, 0, fmt.Errorf("reach Consul: %w", err)
	}
	for _, pair := range pairs {
		record, err := decode[T](pair)
		if err != nil {
			return nil, 0, err
		}
		records = append(records, record.value)
	}
	return records, max(meta.LastIndex, 1), nil
}

// write applies all of ops or none. It returns false if one of their conditions did not hold.
func (c *client) write(ctx context.Context, ops ...*consul.KVTxnOp) (bool, error) {
	result := c.writes.do(ctx, ops)
	return result.ok, result.err
}

// put writes a record if its key is still at index.
func put(key string, index uint64, record any) *consul.KVTxnOp {
	var value bytes.Buffer
	encoder := json.NewEncoder(&value)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(record); err != nil {
		panic(err) // Records hold strings, times and validated numbers.
	}
	return &consul.KVTxnOp{Verb: consul.KVCAS, Key: key, Index: index, Value: value.Bytes()}
}

// remove deletes a record if it has not changed. One that is already gone counts as deleted.
func remove[T any](record stored[T]) *consul.KVTxnOp {
	return &consul.KVTxnOp{Verb: consul.KVDeleteCAS, Key: record.key, Index: record.index}
}

// absent fails its transaction if key exists.
func absent(key string) *consul.KVTxnOp {
	return &consul.KVTxnOp{Verb: consul.KVCheckNotExists, Key: key}
}

// set writes a record whatever was there, unless a newer program wrote that.
func set[T any](ctx context.Context, c *client, key string, record T) error {
	return update(ctx, c, key, func(old stored[T]) (*consul.KVTxnOp, error) { return put(key, old.index, record), nil })
}

// update reads a record and applies what change makes of it, again and again until no other
// writer came between. A nil operation leaves the record alone.
func update[T any](ctx context.Context, c *client, key string, change func(stored[T]) (*consul.KVTxnOp, error)) error {
	for {
		record, err := get[T](ctx, c, key)
		if err != nil {
			return err
		}
		op, err := change(record)
		if op == nil || err != nil {
			return err
		}
		if ok, err := c.write(ctx, op); ok || err != nil {
			return err
		}
	}
}

// removeIf deletes the records under dir that are due.
func removeIf[T any](ctx context.Context, c *client, dir string, due func(T) bool) error {
	var ops []*consul.KVTxnOp
	err := scan(ctx, c, dir, func(record stored[T]) error {
		if due(record.value) {
			ops = append(ops, remove(record))
		}
		return nil
	})
	if err != nil {
		return err
	}
	return c.removeAll(ctx, ops)
}

// removeAll stops at a batch in which a record has changed, and leaves the rest to the next sweep.
func (c *client) removeAll(ctx context.Context, ops []*consul.KVTxnOp) error {
	for batch := range slices.Chunk(ops, maxOps) {
		if ok, err := c.write(ctx, batch...); !ok {
			return err
		}
	}
	return nil
}

// tenantDir is a tenant's part of dir.
func tenantDir(dir, tenant string) string { return dir + url.QueryEscape(tenant) + "/" }

// refusal turns the result of a write whose condition did not hold into ErrRefused.
func refusal(ok bool, err error) error {
	if err == nil && !ok {
		return ErrRefused
	}
	return err
}

func writeOptions(ctx context.Context) *consul.WriteOptions {
	return new(consul.WriteOptions).WithContext(ctx)
}

// sessionTTL is the least that Consul allows. The locks of a dead process last up to twice as long.
const sessionTTL = 10 * time.Second

// createSession returns a session whose keys are deleted when it ends. The caller must renew it.
func (c *client) createSession(ctx context.Context, name string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	session, _, err := c.consul.Session().Create(&consul.SessionEntry{
		Name: name, TTL: sessionTTL.String(), LockDelay: time.Millisecond, Behavior: consul.SessionBehaviorDelete,
	}, writeOptions(ctx))
	if err != nil {
		return "", fmt.Errorf("create a Consul session: %w", err)
	}
	return session, nil
}

// destroySession tries for at most timeout. If it fails, the session expires.
func (c *client) destroySession(session string, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	_, _ = c.consul.Session().Destroy(session, writeOptions(ctx))
}
