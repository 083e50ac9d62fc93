package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
)

func newTemplateCommand() *cobra.Command {
	return newParentCommand("template", "Build and keep the templates that sandboxes start from",
		newTemplateBuildCommand(), newTemplateImportCommand(), newTemplatePrefetchCommand(),
		&cobra.Command{
			Use:               "list [PREFIX]",
			Aliases:           []string{"ls"},
			Short:             "List the templates, or those whose names start with PREFIX",
			Args:              wantArgs(0, 1),
			ValidArgsFunction: completeTemplate,
			RunE:              showing(listTemplates),
		},
		&cobra.Command{
			Use:               "inspect NAME[@DIGEST]",
			Aliases:           []string{"show"},
			Short:             "Show a template's layers and defaults",
			Args:              wantArgs(1, 1),
			ValidArgsFunction: completeTemplate,
			RunE:              showing(inspectTemplate),
		},
		newDeleteCommand("NAME", "Remove templates' names; their leases go on", completeTemplates, deleteTemplates),
		&cobra.Command{
			Use:               "gc",
			Short:             "Remove from the store what nothing needs, except young blobs",
			Args:              wantArgs(0, 0),
			ValidArgsFunction: cobra.NoFileCompletions,
			RunE:              showing(collectStore),
		},
	)
}

// completeTemplates leaves the filtering to the server, which may have many thousands.
func completeTemplates(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	return completeFrom(func(ctx context.Context, client *api.Client) (names []cobra.Completion, err error) {
		templates, err := client.Templates(ctx, typed)
		for _, t := range templates {
			names = append(names, console.Printable(t.Name))
		}
		return names, err
	})(cmd, args, typed)
}

func listTemplates(ctx context.Context, client *api.Client, args []string) (view, error) {
	templates, err := client.Templates(ctx, strings.Join(args, ""))
	rows := [][]string{{"NAME", "DIGEST", "SIZE", "BUILT", "SOURCE"}}
	for _, t := range templates {
		rows = append(rows, []string{t.Name, fmt.Sprintf("%.19s", t.Digest), console.Bytes(t.Size), formatBuilt(t), t.Source})
	}
	return view{api.TemplateList{Templates: templates}, rows}, err
}

func inspectTemplate(ctx context.Context, client *api.Client, args []string) (view, error) {
	if _, _, err := api.SplitTemplate(args[0]); err != nil {
		return view{}, err
	}
	t, err := client.Template(ctx, args[0])
	var rows [][]string
	add := func(name string, values ...string) {
		for _, value := range values {
			if value != "" {
				rows = append(rows, []string{name, value})
			}
		}
	}
	addArgv := func(name string, argv []string) {
		if len(argv) > 0 {
			add(name, fmt.Sprintf("%q", argv))
		}
	}
	add("name", t.Name)
	add("digest", t.Digest)
	add("source", t.Source)
	add("built", formatBuilt(t))
	add("size", console.Bytes(t.Size))
	add("user", t.Config.User)
	add("workdir", t.Config.WorkDir)
	addArgv("shell", t.Config.Shell)
	addArgv("entrypoint", t.Config.Entrypoint)
	addArgv("cmd", t.Config.Cmd)
	add("start", t.Start)
	add("ready", t.Ready)
	if t.ReadyTimeoutSeconds > 0 {
		add("ready timeout", (time.Duration(t.ReadyTimeoutSeconds) * time.Second).String())
	}
	add("env", t.Config.Env...)
	for _, layer := range t.Layers {
		add("layer", layer.Digest+"  "+console.Bytes(layer.Size))
	}
	return view{t, rows}, err
}

// deleteTemplates goes on past a name that is wrong, and stops at any other failure.
func deleteTemplates(cmd *cobra.Command, client *api.Client, names []string) error {
	deleted := []string{}
	var rows [][]string
	var failures []error
	for _, name := range names {
		if slices.Contains(deleted, name) {
			continue
		}
		err := api.CheckName("template", name)
		if err == nil {
			err = client.DeleteTemplate(cmd.Context(), name)
		}
		if err == nil {
			deleted, rows = append(deleted, name), append(rows, []string{name})
			continue
		}
		failures = append(failures, err)
		if code := api.CodeOf(err); code != api.CodeNotFound && code != api.CodeInvalid {
			break
		}
	}
	return errors.Join(append(failures, printValue(cmd, map[string][]string{"deleted": deleted}, rows))...)
}

func collectStore(ctx context.Context, client *api.Client, _ []string) (view, error) {
	done, err := client.Collect(ctx)
	return view{done, [][]string{
		{"blobs removed", strconv.Itoa(done.Blobs)},
		{"freed", console.Bytes(done.Bytes)},
		{"unfinished writes removed", strconv.Itoa(done.Temporaries)},
		{"blobs in use", strconv.Itoa(done.Referenced)},
	}}, err
}

func formatBuilt(t api.Template) string {
	if t.BuiltAt.IsZero() {
		return ""
	}
	return formatTime(t.BuiltAt)
}

func newTemplatePrefetchCommand() *cobra.Command {
	var all api.PrefetchRequest
	cmd := &cobra.Command{
		Use:   "prefetch [NAME...] [--image REF]...",
		Short: "Have nodes fetch the templates that will soon be leased",
		Long: "Prefetch tells a pool's nodes to fetch templates, and has images pulled that never were.\n" +
			"It does not wait for either. It exits 1 if a template does not exist.",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args)+len(all.Images) == 0 {
				return errors.New("name a template, or give --image")
			}
			return nil
		},
		ValidArgsFunction: completeTemplates,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			all.Templates = args
			return prefetch(cmd, client, all)
		}),
	}
	cmd.Flags().StringArrayVar(&all.Images, "image", nil, "an image in a registry (repeatable)")
	addPoolFlag(cmd, &all.Pool, `the pool whose nodes fetch (default: the one with the tenant's name)`)
	return cmd
}

func prefetch(cmd *cobra.Command, client *api.Client, all api.PrefetchRequest) error {
	var requests []api.PrefetchRequest
	for templates := range slices.Chunk(all.Templates, api.MaxPrefetch) {
		requests = append(requests, api.PrefetchRequest{Pool: all.Pool, Templates: templates})
	}
	for images := range slices.Chunk(all.Images, api.MaxPrefetch) {
		requests = append(requests, api.PrefetchRequest{Pool: all.Pool, Images: images})
	}
	total := api.Prefetched{Fetching: []string{}, Building: []string{}, Unknown: []string{}}
	var rows [][]string
	add := func(into *[]string, state string, names []string) {
		*into = append(*into, names...)
		for _, name := range names {
			rows = append(rows, []string{name, state})
		}
	}
	for _, req := range requests {
		reply, err := client.Prefetch(cmd.Context(), req)
		if err != nil {
			return err
		}
		add(&total.Fetching, "fetching", reply.Fetching)
		add(&total.Building, "building", reply.Building)
		add(&total.Unknown, "unknown", reply.Unknown)
	}
	if err := printValue(cmd, total, rows); err != nil || len(total.Unknown) == 0 {
		return err
	}
	return fmt.Errorf("%d of the templates are unknown, first %q; an image takes --image", len(total.Unknown), total.Unknown[0])
}
