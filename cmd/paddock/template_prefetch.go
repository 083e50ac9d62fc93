package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
)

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
