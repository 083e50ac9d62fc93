package toolchain

import (
	"context"
	"fmt"
	"runtime"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

const debianImage = "debian:bookworm-slim"

// pull unpacks an image in root.
func (c Cache) pull(ctx context.Context, reference, root string) error {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return fmt.Errorf("PADDOCK_BASE_IMAGE: %w", err)
	}
	c.say("Pulling %s for the base root", reference)
	img, err := remote.Image(ref, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain),
		remote.WithPlatform(v1.Platform{OS: "linux", Architecture: runtime.GOARCH}))
	if err != nil {
		return fmt.Errorf("pull %s (PADDOCK_BASE_IMAGE names another copy): %w", reference, err)
	}
	files := mutate.Extract(img)
	defer files.Close()
	// With --ignore-zeros tar reads to the very end, where a layer's wrong digest is reported.
	cmd := command(ctx, "tar", "--extract", "--file=-", "--ignore-zeros", "--numeric-owner", "--preserve-permissions",
		"--anchored", "--exclude=dev/*", "--directory", root)
	cmd.Stdin = files
	if err := run(ctx, cmd); err != nil {
		return fmt.Errorf("unpack %s: %w", reference, err)
	}
	return nil
}
