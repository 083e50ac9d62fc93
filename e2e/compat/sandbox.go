package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

// template is "base" with the suites' files as one more layer.
const template = "compat"

// sandbox runs suites in leases of a cluster's default pool.
type sandbox struct{ client *api.Client }

// newSandbox builds the template from the directory files. It keeps the layer's archive in dir.
func newSandbox(ctx context.Context, cluster *devcluster.Cluster, files, dir string) (b sandbox, err error) {
	if b.client, err = api.NewClient(api.Config{Addr: cluster.Addr, Token: cluster.Token}); err != nil {
		return b, err
	}
	base, err := b.client.Template(ctx, "base")
	if err != nil {
		return b, err
	}
	digest, err := b.putLayer(ctx, files, filepath.Join(dir, "layer.tar"))
	if err != nil {
		return b, fmt.Errorf("upload the suites: %w", err)
	}
	upload := api.Upload{Config: base.Config}
	for _, layer := range base.Layers {
		upload.Layers = append(upload.Layers, layer.Digest)
	}
	upload.Layers = append(upload.Layers, digest)
	_, err = b.client.BuildTemplate(ctx, api.TemplateRequest{Name: template, Upload: &upload}, nil)
	return b, err
}

func (b sandbox) putLayer(ctx context.Context, files, archive string) (digest string, err error) {
	if said, err := exec.CommandContext(ctx, "tar", "--create", "--file", archive, "--directory", files, ".").CombinedOutput(); err != nil {
		return "", fmt.Errorf("tar: %w: %q", err, said)
	}
	layer, err := os.Open(archive)
	if err != nil {
		return "", err
	}
	defer layer.Close()
	sum := sha256.New()
	size, err := io.Copy(sum, layer)
	if err != nil {
		return "", err
	}
	digest = fmt.Sprintf("sha256:%x", sum.Sum(nil))
	_, err = b.client.PutLayer(ctx, digest, io.NewSectionReader(layer, 0, size))
	return digest, err
}

func (b sandbox) run(ctx context.Context, s suite) (_ output, err error) {
	lease, err := b.client.CreateLease(ctx, api.LeaseRequest{Template: template})
	if err != nil {
		return output{}, err
	}
	defer func() { err = errors.Join(err, b.client.Release(ctx, lease.ID)) }()
	request := api.ExecRequest{Program: api.Program{Argv: s.argv()}, TimeoutSeconds: new((patience + time.Minute).Seconds())}
	if _, err := b.client.Exec(ctx, lease.ID, request); err != nil {
		return output{}, err
	}
	return collect(func(path string) ([]byte, error) {
		file, err := b.client.ReadFile(ctx, lease.ID, path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return io.ReadAll(file)
	})
}
