package main

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"
	"math/rand/v2"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
)

// layerFileBytes is the size of each file in a layer, but for the last.
const layerFileBytes = 1e6

// writeLayer writes a tar with size bytes in files under /name, and returns the hash of those bytes.
// They depend on name alone, and are random so that neither compression nor sharing can shrink them.
func writeLayer(ctx context.Context, w io.Writer, name string, size int) (string, error) {
	content, sum := rand.NewChaCha8(sha256.Sum256([]byte(name))), sha256.New()
	archive := tar.NewWriter(w)
	if err := archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: 0o755}); err != nil {
		return "", err
	}
	for i := 0; size > 0 && ctx.Err() == nil; i, size = i+1, size-layerFileBytes {
		header := &tar.Header{Name: fmt.Sprintf("%s/%05d", name, i), Mode: 0o644, Size: int64(min(size, layerFileBytes))}
		if err := archive.WriteHeader(header); err != nil {
			return "", err
		}
		if _, err := io.CopyN(io.MultiWriter(archive, sum), content, header.Size); err != nil {
			return "", err
		}
	}
	return digestOf(sum), cmp.Or(context.Cause(ctx), archive.Close())
}

func digestOf(sum hash.Hash) string { return fmt.Sprintf("sha256:%x", sum.Sum(nil)) }

// layered is a template whose top layer came from writeLayer.
type layered struct {
	api.Template
	content string
}

// addLayer makes the template name: the layers of base, and one more of size bytes.
func (r *rig) addLayer(ctx context.Context, base api.Template, name string, size int) (t layered, err error) {
	var layer bytes.Buffer
	sum := sha256.New()
	if t.content, err = writeLayer(ctx, io.MultiWriter(&layer, sum), name, size); err != nil {
		return t, err
	}
	if _, err := r.api.PutLayer(ctx, digestOf(sum), bytes.NewReader(layer.Bytes())); err != nil {
		return t, fmt.Errorf("upload the layer of %s: %w", name, err)
	}
	upload := api.Upload{Config: base.Config}
	for _, below := range base.Layers {
		upload.Layers = append(upload.Layers, below.Digest)
	}
	upload.Layers = append(upload.Layers, digestOf(sum))
	if t.Template, err = r.api.BuildTemplate(ctx, api.TemplateRequest{Name: name, Upload: &upload}, nil); err != nil {
		return t, fmt.Errorf("build the template %s: %w", name, err)
	}
	return t, nil
}

// addTemplates makes count templates, each of which adds size bytes of its own to base.
func (r *rig) addTemplates(ctx context.Context, base api.Template, count, size int) ([]layered, error) {
	templates := make([]layered, count)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(4)
	for i := range templates {
		group.Go(func() (err error) {
			templates[i], err = r.addLayer(ctx, base, fmt.Sprintf("task-%03d", i), size)
			return err
		})
	}
	return templates, group.Wait()
}

// checkContent leases t, and reads back all of its top layer.
func (r *rig) checkContent(ctx context.Context, t layered) error {
	return r.withLease(ctx, api.LeaseRequest{Template: t.Name}, func(lease string) error {
		out, err := r.exec(ctx, lease, "sh", "-c", `cat /"$0"/* | sha256sum`, t.Name)
		if err == nil && !strings.HasPrefix("sha256:"+out, t.content) {
			return fmt.Errorf("the files of %s have the hash %q, not %s", t.Name, out, t.content)
		}
		return err
	})
}
