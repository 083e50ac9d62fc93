package leaseio

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// copiedName is the name that source gets inside a target directory: "." if only its contents are meant.
func copiedName(source string) string {
	if name := path.Base(source); name != ".." && name != "/" {
		return name
	}
	return "."
}

// Upload copies a local file or directory, or stdin for "-", into the sandbox as `cp -r` does.
// The copy belongs to user, or to the template's user if that is empty.
func (l Lease) Upload(ctx context.Context, source, target, user string) error {
	opts := api.WriteOptions{User: user}
	if source == "-" {
		return l.Client.WriteFile(ctx, l.ID, target, os.Stdin, opts)
	}
	file, err := os.Open(source)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	inside := target == "" || strings.HasSuffix(target, "/")
	if !inside {
		if inside, err = l.isDir(ctx, target); err != nil {
			return err
		}
	}
	if inside {
		target = path.Join(target, copiedName(source))
	}
	if !info.IsDir() {
		opts.Mode = uint32(info.Mode().Perm())
		return l.Client.WriteFile(ctx, l.ID, target, file, opts)
	}
	archive, w := io.Pipe()
	packed := make(chan struct{})
	go func() {
		defer close(packed)
		w.CloseWithError(packTar(w, source))
	}()
	err = l.Client.WriteArchive(ctx, l.ID, target, archive, opts)
	_ = archive.Close()
	<-packed
	return err
}

// openArchive opens remote's tar, and reads its first header, which describes remote itself.
func (l Lease) openArchive(ctx context.Context, remote string) (io.Closer, *tar.Reader, *tar.Header, error) {
	body, err := l.Client.ReadArchive(ctx, l.ID, remote)
	if err != nil {
		return nil, nil, nil, err
	}
	archive := tar.NewReader(body)
	first, err := archive.Next()
	if err != nil {
		_ = body.Close()
		return nil, nil, nil, fmt.Errorf("reading %s: %w", remote, err)
	}
	return body, archive, first, nil
}

// isDir follows links.
func (l Lease) isDir(ctx context.Context, remote string) (bool, error) {
	body, _, first, err := l.openArchive(ctx, remote+"/.")
	if code := api.CodeOf(err); code == api.CodeNotFound || code == api.CodeInvalid || code == api.CodeConflict {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	_ = body.Close()
	return first.Typeflag == tar.TypeDir, nil
}

// Download copies a file or directory out of the sandbox as `cp -r` does, or a file to stdout for "-".
// Nothing that the sandbox sends is written outside target.
func (l Lease) Download(ctx context.Context, source, target string) error {
	if source == "" {
		source = "."
	}
	if target == "-" {
		return l.readFile(ctx, source, func(r io.Reader) error {
			_, err := io.Copy(os.Stdout, r)
			return err
		})
	}
	// All is written through a root at dir, so neither a name in the tar nor a link from an earlier copy leads out.
	dir, name := filepath.Dir(target), filepath.Base(target)
	if info, err := os.Stat(target); strings.HasSuffix(target, "/") || (err == nil && info.IsDir()) {
		dir, name = target, copiedName(source)
	}
	isDir, err := l.isDir(ctx, source)
	if err != nil {
		return err
	}
	if isDir {
		source += "/."
	}
	body, archive, first, err := l.openArchive(ctx, source)
	if err != nil {
		return err
	}
	defer body.Close()
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	switch first.Typeflag {
	case tar.TypeDir:
		return unpackTar(root, name, archive)
	case tar.TypeReg:
		return unpackFile(root, name, first, archive)
	default: // a link to a file is followed; anything else is refused by the sandbox
		return l.readFile(ctx, source, func(r io.Reader) error { return unpackFile(root, name, &tar.Header{Mode: 0o666}, r) })
	}
}

func (l Lease) readFile(ctx context.Context, remote string, use func(io.Reader) error) error {
	body, err := l.Client.ReadFile(ctx, l.ID, remote)
	if err != nil {
		return err
	}
	defer body.Close()
	return use(body)
}
