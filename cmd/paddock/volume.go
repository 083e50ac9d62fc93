package main

import (
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
)

func newVolumeCommand() *cobra.Command {
	return newParentCommand("volume", "Keep directories that outlive leases",
		newVolumeCreateCommand(),
		newListCommand("List volumes", listVolumes),
		newDeleteCommand("NAME", "Delete volumes and their files; one that a lease has is refused", completeVolumes, deleteVolumes))
}

func newVolumeCreateCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "create NAME",
		Short:             "Make an empty volume, unless it exists",
		Example:           "  paddock volume create data\n  tar c . | paddock run --volume data:/data -- tar x -C /data",
		Args:              wantArgs(1, 1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: showing(func(ctx context.Context, client *api.Client, args []string) (view, error) {
			volume, err := client.CreateVolume(ctx, args[0])
			return lineView(volume, volume.Name), err
		}),
	}
}

func listVolumes(ctx context.Context, client *api.Client, _ []string) (view, error) {
	volumes, err := client.Volumes(ctx)
	rows := [][]string{{"NAME", "CREATED", "DIR"}}
	for _, v := range volumes {
		rows = append(rows, []string{v.Name, formatTime(v.CreatedAt), v.Dir})
	}
	return view{api.VolumeList{Volumes: append([]api.Volume{}, volumes...)}, rows}, err
}

func deleteVolumes(cmd *cobra.Command, client *api.Client, args []string) error {
	volumes, err := client.Volumes(cmd.Context())
	if err != nil {
		return err
	}
	return deleteEach(args, func(name string) error {
		if !slices.ContainsFunc(volumes, func(v api.Volume) bool { return v.Name == name }) {
			return api.Errorf(api.CodeNotFound, "there is no volume %q", name)
		}
		return client.DeleteVolume(cmd.Context(), name)
	})
}

// completeMount completes the NAME: of --volume, and leaves the path to be typed.
func completeMount(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	names, directive := completeVolumes(cmd, args, typed)
	for i := range names {
		names[i] += ":"
	}
	return names, directive | cobra.ShellCompDirectiveNoSpace
}

// joinMounts writes mounts as --volume takes them.
func joinMounts(mounts []api.VolumeMount) string {
	var texts []string
	for _, m := range mounts {
		text := m.Name + ":" + m.Path
		if m.ReadOnly {
			text += ":ro"
		}
		texts = append(texts, text)
	}
	return strings.Join(texts, ", ")
}
