// Package atomicfile replaces files so that they are seen whole or not at all, also after a power cut.
//
// It adds three things to renameio's defaults: the temporary file is beside its target and never in /tmp, the mode
// depends neither on the umask nor on the file that is replaced, and the directory is synced too.
package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// Write replaces the file at path. If path is a symbolic link, the link is replaced and its target is left alone.
func Write(path string, data []byte, mode fs.FileMode) error {
	dir := filepath.Dir(path)
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(dir), renameio.WithStaticPermissions(mode))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := file.Write(data); err != nil {
		return err
	}
	if err := file.CloseAtomicallyReplace(); err != nil {
		return err
	}
	return SyncDir(dir)
}

// SyncDir makes the changes to a directory's entries durable.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
