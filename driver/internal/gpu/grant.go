// Package gpu turns what Nomad's device plugin has granted a task into what its sandboxes are given.
//
// A plugin may name device files and mounts. HashiCorp's for NVIDIA only puts UUIDs in NVIDIA_VISIBLE_DEVICES,
// and leaves the rest to a container runtime, whose part is played here.
package gpu

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

const visibleDevices = "NVIDIA_VISIBLE_DEVICES"

var (
	// A UUID must be whole, since NVIDIA's tools take a part of one for any GPU that begins so.
	uuid    = regexp.MustCompile(`^GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)
	gpuFile = regexp.MustCompile(`^/dev/nvidia(0|[1-9][0-9]{0,2})$`)
	// sharedFiles belong to no one GPU. The runtime adds those that nvproxy has a use for.
	sharedFiles = []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"}
)

// Grant is what the device plugin gave a task, with nothing of the job's own.
type Grant struct {
	Env     map[string]string `json:"env,omitempty"`
	Devices []Device          `json:"devices,omitempty"`
	Mounts  []sandbox.Mount   `json:"mounts,omitempty"`
}

// Device is a device file of the host.
type Device struct {
	Source string `json:"source"`
	Target string `json:"target"`
	// Permissions has some of the letters r, w and m. Empty stands for all.
	Permissions string `json:"permissions,omitempty"`
}

// IsZero reports whether nothing was granted.
func (g Grant) IsZero() bool { return len(g.Env)+len(g.Devices)+len(g.Mounts) == 0 }

// Validate refuses a grant that cannot be handed over whole.
func (g Grant) Validate() error {
	if g.IsZero() {
		return nil
	}
	for _, d := range g.Devices {
		switch {
		case !gpuFile.MatchString(d.Source) && !slices.Contains(sharedFiles, d.Source):
			return fmt.Errorf("%q cannot be given to a sandbox: only whole NVIDIA GPUs can", d.Source)
		case d.Target != d.Source:
			return fmt.Errorf("%s cannot appear as %q: gVisor does not rename devices", d.Source, d.Target)
		case d.Permissions != "" && (!strings.Contains(d.Permissions, "r") || !strings.Contains(d.Permissions, "w")):
			return fmt.Errorf("%s has the permissions %q, and gVisor gives a device for both reading and writing", d.Source, d.Permissions)
		}
	}
	if g.Env["MPS_PIPE_DIRECTORY"] != "" || g.Env["CUDA_MPS_PIPE_DIRECTORY"] != "" {
		return errors.New("a GPU that is shared through MPS cannot be given to a sandbox")
	}
	ids := g.IDs()
	if len(ids) == 0 {
		return fmt.Errorf("the device plugin named no NVIDIA GPU, neither as a device file nor in %s", visibleDevices)
	}
	for _, id := range ids {
		if g.byUUID() && !uuid.MatchString(id) {
			return fmt.Errorf("%q in %s is not the UUID of a whole GPU, and gVisor cannot use a part of one (MIG)", id, visibleDevices)
		}
	}
	return nil
}

// byUUID says that the plugin has left the devices and the driver's libraries to us.
func (g Grant) byUUID() bool { return len(g.Devices) == 0 && g.Env[visibleDevices] != "" }

// IDs names each GPU once, by its UUID or its device file.
func (g Grant) IDs() (ids []string) {
	if g.byUUID() {
		ids = strings.Split(g.Env[visibleDevices], ",")
	}
	for _, d := range g.Devices {
		if gpuFile.MatchString(d.Source) {
			ids = append(ids, d.Source)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// minors returns the numbers of the GPUs among files.
func minors(files []string) (gpus []int) {
	for _, file := range files {
		if match := gpuFile.FindStringSubmatch(file); match != nil {
			minor, _ := strconv.Atoi(match[1]) // three digits at most
			gpus = append(gpus, minor)
		}
	}
	return gpus
}

// Environ adds the grant's variables to a command's, and the driver's directories to its search paths.
// Later entries override earlier ones. usualPath is the PATH of a command that has none.
func (g Grant) Environ(env []string, usualPath string) []string {
	for _, name := range slices.Sorted(maps.Keys(g.Env)) {
		env = append(env, name+"="+g.Env[name])
	}
	if g.byUUID() {
		env = extend(env, "PATH", usualPath, driverDir+"/"+binDir)
		env = extend(env, "LD_LIBRARY_PATH", "", driverDir+"/"+libDir)
	}
	return env
}

func extend(env []string, name, list, dir string) []string {
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			list = value
		}
	}
	if slices.Contains(strings.Split(list, ":"), dir) {
		return env
	}
	if list != "" { // an empty entry would stand for the working directory
		list += ":"
	}
	return append(env, name+"="+list+dir)
}

// Encode returns text that is equal for equal grants, and empty for none.
func (g Grant) Encode() string {
	if g.IsZero() {
		return ""
	}
	text, _ := json.Marshal(g) // strings and booleans
	return string(text)
}

// Decode undoes Encode.
func Decode(text string) (g Grant) {
	if text != "" {
		_ = json.Unmarshal([]byte(text), &g) // Encode wrote it
	}
	return g
}
