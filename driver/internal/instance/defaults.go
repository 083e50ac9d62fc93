package instance

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/guest"
)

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
