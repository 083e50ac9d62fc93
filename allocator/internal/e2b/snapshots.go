package e2b

import (
	"cmp"
	"net/http"

	"github.com/paddock-rl/paddock/api"
)

// snapshotInfo names a snapshot as E2B does, to which it is a template.
type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
	id         string
}

func infoOf(snapshot api.Snapshot) snapshotInfo {
	info := snapshotInfo{SnapshotID: tagged(cmp.Or(snapshot.Name, snapshot.ID)), Names: []string{}, id: snapshot.ID}
	if snapshot.Name != "" {
		info.Names = []string{info.SnapshotID}
	}
	return info
}

func takeSnapshot(c call) (int, any, error) {
	var asked struct {
		Name   string `json:"name"`
		Memory *bool  `json:"memory"`
	}
	lease, err := c.decodeFor(&asked)
	if err != nil {
		return 0, nil, err
	}
	if isFalse(asked.Memory) {
		return 0, nil, errDiskOnly
	}
	request := api.SnapshotRequest{Name: nativeName(asked.Name)}
	if request.Name == "" {
		request.TTLSeconds = api.Seconds(api.MaxKeep)
	} else if _, err := c.api.Template(c.Context(), request.Name); err == nil {
		return 0, nil, api.Errorf(api.CodeConflict, "a template is named %q, and would hide a snapshot of that name", request.Name)
	}
	snapshot, err := c.api.CreateSnapshot(c.Context(), lease.ID, request)
	return http.StatusCreated, infoOf(snapshot), err
}

func listSnapshots(c call) (int, any, error) {
	query := c.URL.Query()
	snapshots, err := c.api.Snapshots(c.Context(), query.Get("sandboxID"))
	if err != nil {
		return 0, nil, err
	}
	name, infos := nativeName(query.Get("name")), []snapshotInfo{}
	for _, snapshot := range snapshots {
		if name == "" || name == snapshot.ID || name == snapshot.Name || name == untagged(snapshot.Name) {
			infos = append(infos, infoOf(snapshot))
		}
	}
	infos, err = page(c, infos, func(info snapshotInfo) string { return info.id })
	return http.StatusOK, infos, err
}
