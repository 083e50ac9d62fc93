package store

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"filippo.io/age"
)

// Beside its blobs a store has files, whose names their writers choose. They lie as they are, for
// other programs to read. In a store with keys a file is a blob's header and an age stream, and its
// name ends with encryptedSuffix. Collect leaves files alone.
const encryptedSuffix = ".age"

// PutFile writes a file all at once, in place of any other of that name.
func (s *Store) PutFile(ctx context.Context, name string, content io.Reader) error {
	if err := s.checkFile(ctx, name); err != nil {
		return err
	}
	if s.keys != nil {
		name += encryptedSuffix
	}
	return fileError(name, s.writeObject(ctx, name, func(w io.Writer) error {
		if s.keys != nil {
			return s.encrypt(ctx, w, content)
		}
		_, err := io.Copy(w, content)
		return err
	}))
}

func (s *Store) encrypt(ctx context.Context, to io.Writer, content io.Reader) error {
	k, err := s.keys.current(ctx)
	if err != nil {
		return err
	}
	if _, err := to.Write(header{keyID: k.id}.encode()); err != nil {
		return err
	}
	cipher, err := age.Encrypt(to, k)
	if err != nil {
		return err
	}
	_, err = io.Copy(cipher, content)
	return errors.Join(err, cipher.Close())
}

// OpenFile reads the plain content of a file, by a name that Files gave.
func (s *Store) OpenFile(ctx context.Context, name string) (io.ReadCloser, error) {
	if err := s.checkFile(ctx, name); err != nil {
		return nil, err
	}
	object, err := s.backend.open(ctx, name, -1)
	if err != nil || !strings.HasSuffix(name, encryptedSuffix) {
		return object, fileError(name, err)
	}
	h, err := readHeader(object)
	var plain io.Reader
	if err == nil {
		plain, err = s.keys.decrypt(ctx, object, h.keyID)
	}
	if err != nil {
		return nil, errors.Join(fileError(name, err), object.Close())
	}
	return struct {
		io.Reader
		io.Closer
	}{plain, object}, nil
}

// Files lists, in order, the names in a folder that start with prefix. The name of a folder ends with a slash.
func (s *Store) Files(ctx context.Context, folder, prefix string) ([]string, error) {
	if err := s.checkFile(ctx, folder); err != nil {
		return nil, err
	}
	names, err := s.backend.entries(ctx, folder+"/", prefix)
	slices.Sort(names)
	return names, fileError(folder, err)
}

// RemoveFolder removes a folder of files, if there is one.
func (s *Store) RemoveFolder(ctx context.Context, folder string) error {
	if err := s.checkFile(ctx, folder); err != nil {
		return err
	}
	return fileError(folder, s.backend.removeFolder(ctx, folder+"/"))
}

// checkFile keeps a name inside the store, and away from what the store itself keeps.
func (s *Store) checkFile(ctx context.Context, name string) error {
	top, _, _ := strings.Cut(name, "/")
	if !fs.ValidPath(name) || strings.Contains(top, ".") || slices.Contains([]string{blobPrefix, keptPrefix, damagedPrefix, spoolDir + "/"}, top+"/") {
		return fmt.Errorf("%.200q cannot name a file in the store", name)
	}
	return s.check(ctx)
}

func fileError(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s in the store: %w", name, noSpace(err))
}
