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

	consul "github.com/hashicorp/consul/api"
)

// Version is the format of the records that this program writes, and the newest that it reads.
const Version = 1

const (
	root         = "paddock/"
	nodesDir     = root + "nodes/"
	poolsDir     = root + "pools/"
	templatesDir = root + "templates/"
	liveDir      = root + "live/"
	endedDir     = root + "ended/"
	groupsDir    = root + "groups/"
	keysDir      = root + "keys/"
	turnsDir     = root + "turns/"
	leaderKey    = root + "leader"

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

// ownHead begins the records that this program writes, whose version is then known without a pass over them.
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
	keys, err := c.keys(ctx, dir)
	if err != nil {
		return err
	}
	return visit(ctx, c, keys, each)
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

func absent(key string) *consul.KVTxnOp {
	return &consul.KVTxnOp{Verb: consul.KVCheckNotExists, Key: key}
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
