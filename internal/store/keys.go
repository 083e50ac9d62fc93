package store

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"filippo.io/age"
	vault "github.com/hashicorp/vault/api"
)

const (
	currentField = "current"
	stanzaType   = "paddock-aes-gcm"
	// keysLast is how long a writer may go on with a key after a rotation.
	keysLast = time.Minute
	// refreshWait is how long a writer that has a key waits to hear of a newer one.
	refreshWait = 2 * time.Second
)

// Encrypted encrypts new blobs with a key from the Vault KV secret at path, which is an API path
// such as secret/data/paddock/store. Each field of the secret is a key's id and holds 32 bytes in
// base64, except `current`, which names the key to write with. To rotate, add a field and point
// `current` at it. Old blobs need their old keys, and plain blobs stay readable.
// The caller keeps the client's token alive.
func Encrypted(client *vault.Client, path string) Option {
	return func(s *Store) { s.keys = &keyring{client: client, path: path} }
}

type keyring struct {
	client *vault.Client
	path   string

	mu      sync.Mutex
	keys    map[string]key
	writing key
	asked   time.Time
}

// current returns the key for a new blob. Once it has had one, it does not need Vault to be up.
func (r *keyring) current(ctx context.Context) (key, error) {
	r.mu.Lock()
	known, stale := r.writing.id != "", time.Since(r.asked) > keysLast
	if stale {
		r.asked = time.Now()
	}
	r.mu.Unlock()
	if !known {
		if err := r.load(ctx); err != nil {
			return key{}, err
		}
	} else if stale {
		ctx, cancel := context.WithTimeout(ctx, refreshWait)
		defer cancel()
		_ = r.load(ctx)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.writing, nil
}

// decrypt opens an age stream under the key of that id. r may be nil.
func (r *keyring) decrypt(ctx context.Context, in io.Reader, id string) (io.Reader, error) {
	if r == nil {
		return nil, fmt.Errorf("%w: it is encrypted with key %q, and the store was opened without keys", ErrKey, id)
	}
	k, err := r.named(ctx, id)
	if err != nil {
		return nil, err
	}
	return age.Decrypt(in, k)
}

// named returns the key of an existing blob, which another process may have rotated to.
func (r *keyring) named(ctx context.Context, id string) (key, error) {
	if k, ok := r.cached(id); ok {
		return k, nil
	}
	if err := r.load(ctx); err != nil {
		return key{}, err
	}
	if k, ok := r.cached(id); ok {
		return k, nil
	}
	return key{}, fmt.Errorf("%w: Vault's %s has no key %q: put it back from an earlier version of the secret", ErrKey, r.path, id)
}

func (r *keyring) cached(id string) (key, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	k, ok := r.keys[id]
	return k, ok
}

func (r *keyring) load(ctx context.Context) error {
	secret, err := r.client.Logical().ReadWithContext(ctx, r.path)
	if err != nil {
		return fmt.Errorf("%w: read Vault's %s: %w", ErrKey, r.path, err)
	}
	keys, current, err := parseKeys(secret)
	if err != nil {
		return fmt.Errorf("%w: Vault's %s: %w", ErrKey, r.path, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.keys, r.writing = keys, current
	return nil
}

func parseKeys(secret *vault.Secret) (map[string]key, key, error) {
	if secret == nil || secret.Data == nil {
		return nil, key{}, errors.New("there is no such secret (a path in KV version 2 has /data/ after the mount)")
	}
	fields := secret.Data
	if _, versioned := fields["metadata"].(map[string]any); versioned {
		fields, _ = fields["data"].(map[string]any)
	}
	keys := make(map[string]key)
	for id, value := range fields {
		if id == currentField {
			continue
		}
		text, _ := value.(string)
		material, err := base64.StdEncoding.DecodeString(text)
		if err != nil || len(material) != 32 || id == "" || len(id) > maxKeyIDBytes {
			return nil, key{}, fmt.Errorf("field %q must hold 32 bytes in base64, under a name of at most %d bytes", id, maxKeyIDBytes)
		}
		if keys[id], err = newKey(id, material); err != nil {
			return nil, key{}, err
		}
	}
	id, _ := fields[currentField].(string)
	current, ok := keys[id]
	if !ok {
		return nil, key{}, fmt.Errorf("field %q must name another field, which holds the key", currentField)
	}
	return keys, current, nil
}

// key wraps the random key that age makes for each blob.
type key struct {
	id   string
	aead cipher.AEAD
}

func newKey(id string, material []byte) (key, error) {
	block, err := aes.NewCipher(material)
	if err != nil {
		return key{}, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return key{id, aead}, err
}

// Wrap implements age.Recipient.
func (k key) Wrap(fileKey []byte) ([]*age.Stanza, error) {
	return []*age.Stanza{{Type: stanzaType, Body: k.aead.Seal(nil, nil, fileKey, []byte(k.id))}}, nil
}

// Unwrap implements age.Identity.
func (k key) Unwrap(stanzas []*age.Stanza) ([]byte, error) {
	if len(stanzas) != 1 || stanzas[0].Type != stanzaType {
		return nil, errors.New("its encryption header is damaged")
	}
	fileKey, err := k.aead.Open(nil, nil, stanzas[0].Body, []byte(k.id))
	if err != nil {
		return nil, fmt.Errorf("%w: key %q does not open it: if that key was changed in Vault, put the old one back", ErrKey, k.id)
	}
	return fileKey, nil
}
