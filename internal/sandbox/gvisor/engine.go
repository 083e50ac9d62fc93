package gvisor

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// Platforms are the ways in which gVisor may intercept a guest's system calls. The first is the default.
var Platforms = []string{protocol.Systrap, protocol.KVM}

// CheckPlatform refuses a name that is not one of Platforms.
func CheckPlatform(name string) error {
	if !slices.Contains(Platforms, name) {
		return fmt.Errorf("gVisor's platform must be %s, not %q", strings.Join(Platforms, " or "), name)
	}
	return nil
}

// engine is the program that runs gVisor: paddock-sentry, or runsc.
type engine interface {
	// cgroup says where a sandbox's cgroup belongs.
	cgroup(parent, id string) (*cgroup.Group, error)
	// start makes that cgroup, and returns once the guest runs in it. It sets the sandbox's processes, in
	// its record too.
	start(ctx context.Context, b *gvisorSandbox, l launch) error
	// cleanUp follows a start that failed, once the sandbox has been killed.
	cleanUp(ctx context.Context) error
	// pause and resume stop and continue the guest. Both are safe to repeat, also in a later process.
	pause(ctx context.Context, b *gvisorSandbox) error
	resume(ctx context.Context, b *gvisorSandbox) error
	// checkpoint writes gVisor's files of a snapshot into dir.
	checkpoint(ctx context.Context, b *gvisorSandbox, dir string) error
	// awaitCheckpoint follows resume, and returns once no checkpoint of an earlier process holds the guest still.
	awaitCheckpoint(ctx context.Context, b *gvisorSandbox) error
	// export adds the guest's changes to layer.
	export(ctx context.Context, b *gvisorSandbox, layer *layerWriter) error
}

// engineBuild identifies an engine's programs.
type engineBuild struct {
	// version is for people.
	version string
	digest  string
}

// launch is what an engine starts a sandbox with.
type launch struct {
	spec sandbox.Spec
	// root is the mounted root. snapshot is the directory to restore, or is empty for a boot.
	root, snapshot string
	// stdin and stdout are the guest's ends of the channel.
	stdin, stdout *os.File
}
