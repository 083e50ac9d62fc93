package sentry

import (
	"reflect"
	"time"

	"gvisor.dev/gvisor/pkg/sentry/control/controlapi"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/runsc/boot"
	"gvisor.dev/gvisor/runsc/boot/sentryapi"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/internal/field"
)

// manager is the part of gVisor's container manager that runsc reaches over a socket. Calling it directly
// saves that, and leaves the rest of gVisor's control server out of anybody's reach.
type manager interface {
	SetNetworkArgs(*sentryapi.CreateLinksAndRoutesArgs, *struct{}) error
	StartRoot(id *string, _ *struct{}) error
	Restore(*sentryapi.RestoreOpts, *sentryapi.RestoreReply) error
	Checkpoint(*controlapi.SaveOpts, *struct{}) error
	Pause(_, _ *struct{}) error
	Resume(_, _ *struct{}) error
}

func managerOf(loader *boot.Loader) manager {
	return field.Of(reflect.ValueOf(loader), "ctrl", "manager").Interface().(manager)
}

// kernelOf returns the loader's kernel, which a restore replaces.
func kernelOf(loader *boot.Loader) *kernel.Kernel {
	return field.Of(reflect.ValueOf(loader), "k").Interface().(*kernel.Kernel)
}

// calibrateClocks brings forward the next update of the guest's clocks. They take two samples to calibrate, a
// second apart, and until then each look at the time is a system call.
func calibrateClocks(k *kernel.Kernel) {
	field.Of(reflect.ValueOf(k.Timekeeper()), "timer").Interface().(*time.Timer).Reset(0)
}
