package leaseio

import (
	"archive/tar"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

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

// packTar writes the directories, files and links under dir. Local user ids mean nothing in a sandbox, and are left out.
func packTar(w io.Writer, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	archive := tar.NewWriter(w)
	// Not fs.WalkDir, which refuses names that are not UTF-8.
	top := dir + string(filepath.Separator)
	err = filepath.Walk(top, func(local string, info fs.FileInfo, err error) error {
		if err != nil || local == top {
			return err
		}
		name, err := filepath.Rel(top, local)
		if err != nil {
			return err
		}
		return packEntry(archive, root, name, info)
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

func packEntry(archive *tar.Writer, root *os.Root, name string, info fs.FileInfo) (err error) {
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime().Truncate(time.Second)}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
		return archive.WriteHeader(header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = root.Readlink(name); err != nil {
			return err
		}
		return archive.WriteHeader(header)
	case 0:
		file, err := root.Open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if _, err := io.CopyN(archive, file, header.Size); errors.Is(err, io.EOF) {
			return fmt.Errorf("%s shrank while it was copied", name)
		} else if err != nil {
			return err
		}
		return nil
	default:
		warnSkipped(name)
		return nil
	}
}

func warnSkipped(name string) {
	fmt.Fprintf(os.Stderr, "paddock: skipped %.200q, which is not a file, a directory or a link\n", name)
}

// unpackTar unpacks a sandbox's tar into the directory name of parent. The tar is hostile: it gets
// to write nothing outside that directory, and to make no device or setuid file.
func unpackTar(parent *os.Root, name string, archive *tar.Reader) error {
	// A link here, from an earlier copy, could lead to a neighbour.
	if info, err := parent.Lstat(name); err == nil && !info.IsDir() {
		return fmt.Errorf("%s is in the way of a directory", filepath.Join(parent.Name(), name))
	}
	if err := parent.MkdirAll(name, 0o777); err != nil {
		return err
	}
	root, err := parent.OpenRoot(name)
	if err != nil {
		return err
	}
	defer root.Close()
	for room := int64(api.MaxFileBytes); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("reading the sandbox's archive: %w", err)
		}
		room -= max(header.Size, 0)
		if room < 0 { // a sparse file can claim any size
			return fmt.Errorf("the sandbox's archive unpacks to more than %d GiB", api.MaxFileBytes>>30)
		}
		if err := unpackEntry(root, header, archive); err != nil {
			return fmt.Errorf("unpacking %.200q: %w", header.Name, err)
		}
	}
}

func unpackEntry(root *os.Root, header *tar.Header, content io.Reader) error {
	if !filepath.IsLocal(header.Name) {
		return errors.New("the name leads outside the target")
	}
	name := filepath.Clean(header.Name)
	if err := root.MkdirAll(filepath.Dir(name), 0o777); err != nil {
		return err
	}
	switch header.Typeflag {
	case tar.TypeDir:
		return root.MkdirAll(name, header.FileInfo().Mode().Perm()|0o700) // or it could not be filled
	case tar.TypeReg:
		return unpackFile(root, name, header, content)
	case tar.TypeSymlink:
		return replace(root, name, func(fresh string) error { return root.Symlink(header.Linkname, fresh) })
	case tar.TypeLink:
		return replace(root, name, func(fresh string) error { return root.Link(header.Linkname, fresh) })
	default:
		warnSkipped(header.Name)
		return nil
	}
}

func unpackFile(root *os.Root, name string, header *tar.Header, content io.Reader) error {
	if header.Size > api.MaxFileBytes {
		return fmt.Errorf("the sandbox's file has more than %d GiB", api.MaxFileBytes>>30)
	}
	return replace(root, name, func(fresh string) error {
		file, err := root.OpenFile(fresh, os.O_WRONLY|os.O_CREATE|os.O_EXCL, header.FileInfo().Mode().Perm())
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		return errors.Join(err, file.Close(), root.Chtimes(fresh, time.Time{}, header.ModTime))
	})
}

// replace makes an entry beside name and renames it over. So nothing is written through
// a link that was there, and a copy that is cut short leaves the old file.
func replace(root *os.Root, name string, create func(fresh string) error) error {
	if info, err := root.Lstat(name); err == nil && info.Mode().Type()&^fs.ModeSymlink != 0 {
		return fmt.Errorf("%s is in the way, and is not a file", filepath.Join(root.Name(), name))
	}
	fresh := filepath.Join(filepath.Dir(name), ".paddock-"+rand.Text())
	defer func() { _ = root.Remove(fresh) }()
	if err := create(fresh); err != nil {
		return err
	}
	return root.Rename(fresh, name)
}
