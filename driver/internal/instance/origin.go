package instance

import (
	"encoding/json"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/gpu"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Origin is what a sandbox is made from. Two unused sandboxes of one origin are interchangeable.
type Origin struct {
	Runtime string `json:"runtime"`
	// Build is the runtime's. Empty stands for the node's current one, and an instance's own origin never has that.
	Build    string        `json:"build,omitempty"`
	Template string        `json:"template"` // a digest
	Shape    sandbox.Shape `json:"shape"`
	// Snapshot is the id of a lease's snapshot to restore, in place of the template's own start.
	Snapshot string `json:"snapshot,omitempty"`
	// Placeholders holds NAME=placeholder for each of the pool's secrets, with spaces between.
	// A sandbox that has any trusts the cluster's root.
	Placeholders string `json:"placeholders,omitempty"`
	// Mounted is the mounts as JSON, so that origins can be compared.
	Mounted string `json:"mounted,omitempty"`
	// Granted is the task's gpu.Grant, encoded. It keeps a slot's spares from any other slot.
	Granted string `json:"granted,omitempty"`
}

// HasGPUs reports whether the sandbox has any.
func (o Origin) HasGPUs() bool { return o.Granted != "" }

// Grant decodes Granted.
func (o Origin) Grant() gpu.Grant { return gpu.Decode(o.Granted) }

// From returns the origin of a sandbox like o's that is restored from s.
func (o Origin) From(s nodeapi.Snapshot) Origin {
	o.Snapshot, o.Template, o.Build = s.ID, s.TemplateDigest, s.Needs.Build
	return o
}

// With returns o with those mounts.
func (o Origin) With(mounts []sandbox.Mount) Origin {
	o.Mounted = ""
	if len(mounts) > 0 {
		text, _ := json.Marshal(mounts) // strings and booleans
		o.Mounted = string(text)
	}
	return o
}

// Mounts undoes With.
func (o Origin) Mounts() (mounts []sandbox.Mount) {
	_ = json.Unmarshal([]byte(o.Mounted), &mounts) // empty, or what With wrote
	return mounts
}

// PublicShape is the runtime and the shape as callers see them.
func (o Origin) PublicShape() api.Shape {
	s := o.Shape
	return api.Shape{Runtime: o.Runtime, VCPUs: s.VCPUs, MemoryMB: s.MemoryMB, DiskMB: s.DiskMB, Processes: s.Processes}
}

// UsualPath is what Docker gives an image that sets none, and about what a login shell resets PATH to.
const UsualPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// repeatable fixes the order of sets and hashes, which would differ in each process. The locale and the time zone
// need no variable: nothing of the host's reaches a guest, and one would override the image's /etc/localtime.
var repeatable = []string{"PYTHONHASHSEED=0", "PERL_HASH_SEED=0"}

// Command fills in the template's defaults. Later maps of env override earlier ones, and the device plugin's all.
func (inst *Instance) Command(id string, p api.Program, env ...map[string]string) guest.Command {
	m := inst.root.Manifest
	file := inst.File("", p.User)
	c := guest.Command{
		ID: id, Argv: p.Argv, Script: p.Command, Shell: m.Shell,
		Env: slices.Concat(repeatable, m.Env), Dir: resolve(file.Dir, p.Cwd), User: file.User, MergeStderr: p.MergeStderr,
	}
	if inst.Origin.Placeholders != "" {
		c.Env = slices.Concat(c.Env, guest.TrustEnv(), strings.Fields(inst.Origin.Placeholders))
	}
	for _, vars := range append(env, p.Env) {
		for _, key := range slices.Sorted(maps.Keys(vars)) {
			c.Env = append(c.Env, key+"="+vars[key])
		}
	}
	c.Env = inst.Origin.Grant().Environ(c.Env, UsualPath)
	return c
}

// File names a path in the guest with the template's defaults for directory and user.
func (inst *Instance) File(path, user string) guest.File {
	m := inst.root.Manifest
	if user == "" {
		user = m.User
	}
	return guest.File{Path: path, Dir: resolve("/", m.WorkDir), User: user}
}

func resolve(dir, name string) string {
	if path.IsAbs(name) {
		return name
	}
	return path.Join(dir, name)
}
