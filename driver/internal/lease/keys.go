package lease

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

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

// keyLog is the keys that a lease has used. It reads its file when it is first needed.
// It is safe for concurrent use, and takes no other lock.
type keyLog struct {
	dir string

	mu       sync.Mutex
	requests map[keyHash]requestHash // nil until the file is read
	// size is how much of the file is whole, and unwritten is what a full disk has kept from following it.
	size      int64
	unwritten []byte
}

// find returns the request that a key came with, if it was used, and how many keys the log has.
func (k *keyLog) find(key keyHash) (request requestHash, used bool, count int, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	err = k.loadLocked()
	request, used = k.requests[key]
	return request, used, len(k.requests), err
}

// add notes keys, and returns nil once they and all before them are in the file. What it could not
// write, find knows anyway, and the next add tries again.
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
