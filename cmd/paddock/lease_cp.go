package main

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
)

var leasePathPattern = regexp.MustCompile(`(?s)^([a-z0-9]+):(.*)$`)

func newLeaseCopyCommand() *cobra.Command {
	var user string
	cmd := &cobra.Command{
		Use:   "cp SOURCE TARGET",
		Short: "Copy a file or a directory into or out of a lease",
		Long: `Cp copies like cp -r. One side is written LEASE:PATH; the other is a local path, or - for stdin or stdout.

If TARGET is a directory or ends in /, SOURCE is copied into it. DIR/. stands for what DIR holds.
Nothing that a sandbox sends is written outside TARGET.`,
		Example: "  paddock lease cp ./repo $id:/work/\n  paddock lease cp $id:/logs/verifier/reward.txt -",
		Args: cobra.MatchAll(wantArgs(2, 2), func(_ *cobra.Command, args []string) error {
			if leasePathPattern.MatchString(args[0]) == leasePathPattern.MatchString(args[1]) {
				return errors.New("write exactly one of SOURCE and TARGET as LEASE:PATH; put ./ before a local name with a colon")
			}
			return nil
		}),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
			ids, _ := completeLeases(cmd, args, typed)
			if len(ids) == 0 || typed == "" {
				return nil, cobra.ShellCompDirectiveDefault
			}
			for i, id := range ids {
				ids[i] = strings.Replace(id, "\t", ":\t", 1)
			}
			return ids, cobra.ShellCompDirectiveNoSpace
		},
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			from, to := leasePathPattern.FindStringSubmatch(args[0]), leasePathPattern.FindStringSubmatch(args[1])
			return interruptible(cmd.Context(), func() error {
				if from != nil {
					return copier{client: client, lease: from[1]}.download(cmd.Context(), from[2], args[1])
				}
				return copier{client: client, lease: to[1], user: user}.upload(cmd.Context(), args[0], to[2])
			})
		}),
	}
	cmd.Flags().StringVarP(&user, "user", "u", "", "who owns what is copied into the sandbox (default: the template's user)")
	return cmd
}

type copier struct {
	client *api.Client
	lease  string
	user   string
}

// copiedName is the name that source gets inside a target directory: "." if only its contents are meant.
func copiedName(source string) string {
	if name := path.Base(source); name != ".." && name != "/" {
		return name
	}
	return "."
}

func (c copier) upload(ctx context.Context, source, target string) error {
	opts := api.WriteOptions{User: c.user}
	if source == "-" {
		return c.client.WriteFile(ctx, c.lease, target, os.Stdin, opts)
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
		if inside, err = c.isDir(ctx, target); err != nil {
			return err
		}
	}
	if inside {
		target = path.Join(target, copiedName(source))
	}
	if !info.IsDir() {
		opts.Mode = uint32(info.Mode().Perm())
		return c.client.WriteFile(ctx, c.lease, target, file, opts)
	}
	archive, w := io.Pipe()
	packed := make(chan struct{})
	go func() {
		defer close(packed)
		w.CloseWithError(packTar(w, source))
	}()
	err = c.client.WriteArchive(ctx, c.lease, target, archive, opts)
	_ = archive.Close()
	<-packed
	return err
}

// openArchive opens remote's tar, and reads its first header, which describes remote itself.
func (c copier) openArchive(ctx context.Context, remote string) (io.Closer, *tar.Reader, *tar.Header, error) {
	body, err := c.client.ReadArchive(ctx, c.lease, remote)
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
func (c copier) isDir(ctx context.Context, remote string) (bool, error) {
	body, _, first, err := c.openArchive(ctx, remote+"/.")
	if code := api.CodeOf(err); code == api.CodeNotFound || code == api.CodeInvalid || code == api.CodeConflict {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	_ = body.Close()
	return first.Typeflag == tar.TypeDir, nil
}

func (c copier) download(ctx context.Context, source, target string) error {
	if source == "" {
		source = "."
	}
	if target == "-" {
		return c.readFile(ctx, source, func(r io.Reader) error {
			_, err := io.Copy(os.Stdout, r)
			return err
		})
	}
	// All is written through a root at dir, so neither a name in the tar nor a link from an earlier copy leads out.
	dir, name := filepath.Dir(target), filepath.Base(target)
	if info, err := os.Stat(target); strings.HasSuffix(target, "/") || (err == nil && info.IsDir()) {
		dir, name = target, copiedName(source)
	}
	isDir, err := c.isDir(ctx, source)
	if err != nil {
		return err
	}
	if isDir {
		source += "/."
	}
	body, archive, first, err := c.openArchive(ctx, source)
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
		return c.readFile(ctx, source, func(r io.Reader) error { return unpackFile(root, name, &tar.Header{Mode: 0o666}, r) })
	}
}

func (c copier) readFile(ctx context.Context, remote string, use func(io.Reader) error) error {
	body, err := c.client.ReadFile(ctx, c.lease, remote)
	if err != nil {
		return err
	}
	defer body.Close()
	return use(body)
}
