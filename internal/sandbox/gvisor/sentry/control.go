package sentry

import (
	"errors"
	"sync"

	"gvisor.dev/gvisor/pkg/control/server"
	"gvisor.dev/gvisor/pkg/sentry/control"
	"gvisor.dev/gvisor/pkg/sentry/control/controlapi"
	"gvisor.dev/gvisor/pkg/state/statefile"
	"gvisor.dev/gvisor/pkg/urpc"
	"gvisor.dev/gvisor/runsc/boot"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// Control has the methods of protocol.ControlSocket. gVisor's server finds them by their names.
type Control struct {
	id      string
	manager manager
	files   control.Fs

	// mu makes the calls take turns, also when an earlier driver has left one running.
	mu     sync.Mutex
	paused bool
}

// Files is the argument of a call that comes with files. The server closes them when the call ends.
type Files struct{ urpc.FilePayload }

func serveControl(loader *boot.Loader, id string) error {
	srv, err := server.CreateFromFD(controlFD)
	if err != nil {
		return err
	}
	srv.Register(&Control{id: id, manager: managerOf(loader), files: control.Fs{Kernel: kernelOf(loader)}})
	srv.StartServing()
	return nil
}

// Pause is protocol.MethodPause.
func (c *Control) Pause(_, _ *struct{}) error { return c.setPaused(true, c.manager.Pause) }

// Resume is protocol.MethodResume.
func (c *Control) Resume(_, _ *struct{}) error { return c.setPaused(false, c.manager.Resume) }

// setPaused keeps count for gVisor, whose pauses nest and which panics at a resume too many.
func (c *Control) setPaused(paused bool, change func(_, _ *struct{}) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.paused == paused {
		return nil
	}
	c.paused = paused
	return change(nil, nil)
}

// Checkpoint is protocol.MethodCheckpoint.
func (c *Control) Checkpoint(args *Files, _ *struct{}) error {
	if len(args.Files) != len(protocol.SnapshotFiles) {
		return errors.New("a checkpoint needs its three files")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.manager.Checkpoint(&controlapi.SaveOpts{
		FilePayload: args.FilePayload, HavePagesFile: true, Resume: true, Metadata: statefile.CompressionLevelNone.ToMetadata(),
	}, nil)
}

// Export is protocol.MethodExport.
func (c *Control) Export(args *Files, _ *struct{}) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.files.TarRootfsUpperLayer(&controlapi.TarRootfsUpperLayerOpts{FilePayload: args.FilePayload, ContainerID: c.id}, nil)
}

// Changes is protocol.MethodChanges.
func (c *Control) Changes(args *Files, _ *struct{}) error {
	if len(args.Files) != 1 {
		return errors.New("a list of changes needs one file")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return listChanges(c.files.Kernel, args.Files[0])
}
