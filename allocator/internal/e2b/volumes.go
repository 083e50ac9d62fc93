package e2b

import (
	"net/http"
	"slices"

	"github.com/paddock-rl/paddock/api"
)

// volume has its name for an id.
type volume struct {
	VolumeID string `json:"volumeID"`
	Name     string `json:"name"`
	// Token is required by the SDKs. It is for the routes to a volume's files, which are not served.
	Token string `json:"token"`
}

func volumeOf(v api.Volume) volume { return volume{VolumeID: v.Name, Name: v.Name, Token: "none"} }

func createVolume(c call) (int, any, error) {
	var request struct {
		Name string `json:"name"`
	}
	if err := c.decode(&request); err != nil {
		return 0, nil, err
	}
	made, err := c.api.CreateVolume(c.Context(), request.Name)
	return http.StatusCreated, volumeOf(made), err
}

func listVolumes(c call) (int, any, error) {
	all, err := c.api.Volumes(c.Context())
	volumes := []volume{}
	for _, v := range all {
		volumes = append(volumes, volumeOf(v))
	}
	return http.StatusOK, volumes, err
}

func getVolume(c call) (int, any, error) {
	all, err := c.api.Volumes(c.Context())
	if err != nil {
		return 0, nil, err
	}
	i := slices.IndexFunc(all, func(v api.Volume) bool { return v.Name == c.PathValue("volume") })
	if i < 0 {
		return 0, nil, api.Errorf(api.CodeNotFound, "there is no volume %.128q", c.PathValue("volume"))
	}
	return http.StatusOK, volumeOf(all[i]), nil
}

func deleteVolume(c call) (int, any, error) {
	if _, _, err := getVolume(c); err != nil {
		return 0, nil, err
	}
	return http.StatusNoContent, nil, c.api.DeleteVolume(c.Context(), c.PathValue("volume"))
}
