package disk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
)

// MinBlankMB is the size of the smallest writable disk.
const MinBlankMB = 4

// FindMkfs returns the path of mkfs.ext4, which Blank needs.
func FindMkfs() (string, error) {
	for _, name := range []string{"mkfs.ext4", "/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("microVMs need mkfs.ext4 for their disks: install e2fsprogs")
}

// Blank makes a new sparse file of just mb megabytes, with an empty ext4 file system. About 93% of it
// can hold files, and it has room for as many of them as it has blocks.
func Blank(ctx context.Context, path string, mb int) error {
	if err := blank(ctx, path, mb); err != nil {
		return fmt.Errorf("make a disk of %d MB: %w", mb, err)
	}
	return nil
}

func blank(ctx context.Context, path string, mb int) (err error) {
	if mb < MinBlankMB {
		return fmt.Errorf("disk_mb must be at least %d", MinBlankMB)
	}
	mkfs, err := FindMkfs()
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, f.Close()); err != nil {
			_ = os.Remove(path)
		}
	}()
	if err := f.Truncate(int64(mb) << 20); err != nil {
		return err
	}
	// The disk never outlives its guest's memory, so it needs no journal and no spare superblocks. The
	// features are all named, since the host's defaults may be newer than the guest's kernel.
	cmd := exec.CommandContext(ctx, mkfs, "-q", "-F", "-b", "4096", "-I", "256", "-i", "4096", "-m", "0",
		"-O", "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file,large_file,sparse_super,sparse_super2,uninit_bg",
		"-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0", "/proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{f}
	cmd.Env = []string{"MKE2FS_CONFIG=" + os.DevNull}
	output, err := cmd.CombinedOutput()
	if ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		return fmt.Errorf("%s: %w: %q", mkfs, err, bytes.TrimSpace(output))
	}
	return nil
}
