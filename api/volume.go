package api

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
)

// MaxVolumes is how many volumes one lease can mount.
const MaxVolumes = 8

// Volume is a named directory that outlives leases and resets.
type Volume struct {
	Name      string    `json:"name"`
	CreatedAt time.Time `json:"created_at"`
	// Dir is where its files are, below the volume_dir of the nodes that have it.
	Dir string `json:"dir"`
}

// VolumeRequest makes an empty volume.
type VolumeRequest struct {
	Name string `json:"name"`
}

// VolumeList is the reply of GET /v1/volumes.
type VolumeList struct {
	Volumes []Volume `json:"volumes"`
}

// VolumeMount shows a volume to a lease. A volume has one writer, or any number of readers.
// A writer makes the volume if it does not exist.
type VolumeMount struct {
	Name     string `json:"name"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
}

func (m VolumeMount) String() string {
	if m.ReadOnly {
		return m.Name + " read-only at " + m.Path
	}
	return m.Name + " at " + m.Path
}

// Writes reports whether any of mounts is writable.
func Writes(mounts []VolumeMount) bool {
	return slices.ContainsFunc(mounts, func(m VolumeMount) bool { return !m.ReadOnly })
}

// SamePlaces reports whether a snapshot taken with one list of mounts can be restored with the other.
func SamePlaces(a, b []VolumeMount) bool {
	return len(a) == len(b) && !slices.ContainsFunc(a, func(x VolumeMount) bool {
		return !slices.ContainsFunc(b, func(y VolumeMount) bool { return x.Path == y.Path && x.ReadOnly == y.ReadOnly })
	})
}

// Validate returns an *Error if the name is bad.
func (r VolumeRequest) Validate() error { return checkVolumeName("name", r.Name) }

func checkVolumeName(field, name string) error {
	if name == "" {
		return Errorf(CodeInvalid, "%s is required", field)
	}
	return checkID(field, name)
}

func checkVolumes(mounts []VolumeMount) error {
	if len(mounts) > MaxVolumes {
		return Errorf(CodeInvalid, "volumes has %d entries; the limit is %d", len(mounts), MaxVolumes)
	}
	within := func(inner, outer string) bool { return strings.HasPrefix(inner+"/", outer+"/") }
	for i, m := range mounts {
		if err := cmp.Or(checkVolumeName("volumes: name", m.Name), CheckPath("volumes: path", m.Path)); err != nil {
			return err
		}
		if !path.IsAbs(m.Path) || m.Path != path.Clean(m.Path) || m.Path == "/" {
			return Errorf(CodeInvalid, "volumes: path %.60q must be absolute and plain, like /data", m.Path)
		}
		for _, reserved := range []string{"/proc", "/sys", "/dev", "/.paddock"} {
			if within(m.Path, reserved) {
				return Errorf(CodeInvalid, "volumes: path %.60q is in %s, which the sandbox needs", m.Path, reserved)
			}
		}
		for _, other := range mounts[:i] {
			if other.Name == m.Name || within(m.Path, other.Path) || within(other.Path, m.Path) {
				return Errorf(CodeInvalid, "volumes: %q and %q must differ in name, and neither path may hold the other", other.Name, m.Name)
			}
		}
	}
	return nil
}

// CreateVolume makes an empty volume. One that exists is returned as it is.
func (c *Client) CreateVolume(ctx context.Context, name string) (Volume, error) {
	return fetch[Volume](ctx, c, to(routes.CreateVolume).withJSON(VolumeRequest{Name: name}))
}

// Volumes lists the volumes.
func (c *Client) Volumes(ctx context.Context) ([]Volume, error) {
	list, err := fetch[VolumeList](ctx, c, to(routes.ListVolumes))
	return list.Volumes, err
}

// DeleteVolume deletes a volume and its files. It fails with conflict while a lease has it.
func (c *Client) DeleteVolume(ctx context.Context, name string) error {
	return c.do(ctx, to(routes.DeleteVolume, name))
}
