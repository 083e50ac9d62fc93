package lease

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
)

// A lease keeps the results of only its latest calls, but must know all their keys for as long as it
// lasts, so that no repeat acts a second time. It keeps those as hashes, in a file that only grows:
//
//	"PDKKEYS" | version (1 byte) | and for each key: its hash (16) | the hash of its request (8)
//
// The file lies in the lease's directory, and so outlives the driver and travels with a pause.
const (
	keysFile       = "keys"
	keysMagic      = "PDKKEYS"
	keysHeader     = keysMagic + "\x01"
	keyHashBytes   = 16
	keyRecordBytes = keyHashBytes + 8
)

// A key counts within its kind of call.
//
//	call      enters the log                 and a repeat then gets
//	command   when the history drops it      a conflict
//	reset     when it is among the oldest    the lease as it is
//	snapshot  once it is recorded            the snapshot while that is remembered, then a conflict
//	process   once it has started            the process while the sandbox has it, then a conflict
const (
	commandKeys  = "command"
	resetKeys    = "reset"
	snapshotKeys = "snapshot"
	processKeys  = "process"

	// rememberedResets is how many keys of resets stay in the lease's record. They are written with the
	// reset's own change to it, so a driver that is killed leaves both or neither.
	rememberedResets = 64
)

type (
	keyHash     [keyHashBytes]byte
	requestHash [keyRecordBytes - keyHashBytes]byte
)

// keyUse is a key and the request that came with it.
type keyUse struct {
	key     keyHash
	request requestHash
}

// useOf hashes a key within its scope, such as the kind of call. request is a fingerprint.
func useOf(scope, key, request string) keyUse {
	keySum := sha256.Sum256([]byte(scope + "\x00" + key))
	requestSum := sha256.Sum256([]byte(request))
	return keyUse{keyHash(keySum[:]), requestHash(requestSum[:])}
}

// fingerprint tells a repeat of a request from another one.
func fingerprint(request any) string {
	hash := sha256.New()
	_ = json.NewEncoder(hash).Encode(request) // it was decoded from JSON
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

func newID() string { return strings.ToLower(rand.Text()[:16]) }

// idFor returns an id for what request makes. A repeat under the same key gets the same id.
func idFor(key string, request any) string {
	if key == "" {
		return newID()
	}
	return fingerprint([]any{key, request})[:16]
}

// keyLog is the keys that a lease has used. It reads its file when it is first needed.
// It is safe for concurrent use, and takes no other lock.
type keyLog struct {
	lease, dir string
	log        hclog.Logger

	mu       sync.Mutex
	requests map[keyHash]requestHash // nil until the file is read
	// size is how much of the file is whole, and unwritten is what a full disk has kept from following it.
	size      int64
	unwritten []byte
}

// repeats says whether the log has a key already. It refuses one that came with another request,
// which it describes as mismatch, and a new one past the limit.
func (k *keyLog) repeats(use keyUse, mismatch string) (bool, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.loadLocked(); err != nil {
		return false, err
	}
	request, used := k.requests[use.key]
	switch {
	case used && request != use.request:
		return false, api.Errorf(api.CodeConflict, "%s", mismatch)
	case !used && len(k.requests) >= api.MaxKeys:
		return false, api.Errorf(api.CodeConflict,
			"lease %s has used %d idempotency keys and ids, which is the limit; fork it, or take a new lease", k.lease, api.MaxKeys)
	}
	return used, nil
}

// repeatsKey is repeats for an Idempotency-Key, which may be empty. request is a fingerprint.
func (k *keyLog) repeatsKey(kind, key, request string) (bool, error) {
	if key == "" {
		return false, nil
	}
	return k.repeats(useOf(kind, key, request), "the Idempotency-Key was already used for another "+kind)
}

// useKey enters the key of a call that has had its effect, and so must not fail for a full disk.
func (k *keyLog) useKey(kind, key, request string) {
	if key == "" {
		return
	}
	if err := k.add(useOf(kind, key, request)); err != nil {
		k.log.Error("an idempotency key would not survive a restart of the driver", "error", err)
	}
}

// repeatsReset says whether a reset was made under key. recent is the keys in the lease's record.
func (k *keyLog) repeatsReset(recent []string, key string) (bool, error) {
	if slices.Contains(recent, key) {
		return true, nil
	}
	return k.repeatsKey(resetKeys, key, "")
}

// noteReset returns recent with key added, and moves its oldest keys to the log.
func (k *keyLog) noteReset(recent []string, key string) []string {
	if key == "" {
		return recent
	}
	recent = append(slices.Clone(recent), key)
	for len(recent) > rememberedResets {
		if err := k.add(useOf(resetKeys, recent[0], "")); err != nil {
			break // the next reset tries again
		}
		recent = recent[1:]
	}
	return recent
}

// add notes keys, and returns nil once they and all before them are in the file. What it could not
// write, repeats knows anyway, and the next add tries again.
func (k *keyLog) add(uses ...keyUse) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(uses) == 0 && len(k.unwritten) == 0 {
		return nil
	}
	if err := k.loadLocked(); err != nil {
		return err
	}
	for _, use := range uses {
		if _, known := k.requests[use.key]; !known {
			k.requests[use.key] = use.request
			k.unwritten = append(k.unwritten, use.key[:]...)
			k.unwritten = append(k.unwritten, use.request[:]...)
		}
	}
	if err := k.writeLocked(); err != nil {
		return fmt.Errorf("recording the lease's idempotency keys: %w", err)
	}
	return nil
}

// flush writes what an earlier add could not.
func (k *keyLog) flush() error { return k.add() }

func (k *keyLog) path() string { return filepath.Join(k.dir, keysFile) }

// writeLocked writes at size and not at the end, and so over a record that a failed write has torn.
func (k *keyLog) writeLocked() error {
	data := k.unwritten
	if k.size == 0 {
		data = append([]byte(keysHeader), data...)
	}
	file, err := os.OpenFile(k.path(), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteAt(data, k.size)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	k.size += int64(len(data))
	k.unwritten = nil
	return nil
}

func (k *keyLog) loadLocked() error {
	if k.requests != nil {
		return nil
	}
	data, err := os.ReadFile(k.path())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("reading the lease's idempotency keys: %w", err)
	}
	// Only a crash of the machine damages the header, and the lease must then still take its reset.
	if len(data) < len(keysHeader) || !bytes.HasPrefix(data, []byte(keysMagic)) {
		k.requests = map[keyHash]requestHash{}
		return nil
	}
	if string(data[:len(keysHeader)]) != keysHeader {
		return fmt.Errorf("%s: %w", k.path(), statefile.ErrNewer)
	}
	records := data[len(keysHeader):]
	records = records[:len(records)-len(records)%keyRecordBytes]
	k.requests = make(map[keyHash]requestHash, len(records)/keyRecordBytes)
	for record := range slices.Chunk(records, keyRecordBytes) {
		k.requests[keyHash(record)] = requestHash(record[keyHashBytes:])
	}
	k.size = int64(len(keysHeader) + len(records))
	return nil
}
