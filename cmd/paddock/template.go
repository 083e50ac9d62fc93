package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/templatebuild"
	"github.com/paddock-rl/paddock/internal/templatefile"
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

func newTemplateBuildCommand() *cobra.Command {
	var entry templatebuild.Entry
	var builder templatebuild.Builder
	cmd := &cobra.Command{
		Use:   "build NAME (--image REF | --dockerfile PATH | --file T.hcl)",
		Short: "Build a template, and point NAME at it",
		Long: `Build makes a template and prints NAME@DIGEST. Its log goes to stderr. NAME changes only if
the build succeeds, and leases of what it named before go on.

REF is an image in a registry, which the cluster pulls, or one of these, of which the layers
that the cluster lacks are uploaded:

  oci:DIR[:NAME]              an OCI layout
  docker-archive:FILE[:NAME]  the output of 'docker save'
  rootfs:DIR                  a root's files`,
		Example: "  paddock template build py --image python:3.13\n" +
			"  paddock template build app --dockerfile . --build-arg VERSION=2 --target test\n" +
			"  paddock template build db --file db.hcl",
		Args: cobra.MatchAll(wantArgs(1, 1), func(_ *cobra.Command, args []string) error {
			entry.Name = args[0]
			switch {
			case entry.Sources() != 1:
				return errors.New("give exactly one of --image, --dockerfile and --file")
			case entry.Image != "" && (entry.Context != "" || entry.Target != "" || entry.Args != nil):
				return errors.New("--context, --build-arg and --target are for a Dockerfile, not for --image")
			}
			return api.CheckName("NAME", entry.Name)
		}),
		ValidArgsFunction: completeTemplate,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, _ []string) error {
			builder.Client = client
			log := &console.LineWriter{Each: func(line string) { cmd.PrintErrln(line) }}
			built, err := builder.Build(cmd.Context(), entry, log)
			if mistakes, ok := errors.AsType[*templatefile.FileError](err); ok {
				_, _ = io.WriteString(log, mistakes.Report())
				err = exitStatus(exitFailed)
			}
			log.Flush()
			if err != nil {
				return err
			}
			return printValue(cmd, built, [][]string{{built.Name + "@" + built.Digest}})
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&entry.Image, "image", "", "an image: a registry's reference, oci:DIR, docker-archive:FILE or rootfs:DIR")
	flags.StringVar(&entry.Dockerfile, "dockerfile", "", "a Dockerfile, or the directory that holds it")
	flags.StringVarP(&entry.File, "file", "f", "", "a template in HCL")
	flags.StringVar(&entry.Context, "context", "", "the directory that COPY and ADD read (default: the Dockerfile's)")
	flags.Var(pairsFlag(&entry.Args, true), "build-arg", "set an ARG; a bare KEY takes its value from your environment (repeatable)")
	flags.StringVar(&entry.Target, "target", "", "the stage to build (default: the last)")
	addBuilderFlags(cmd, &builder)
	cobra.CheckErr(errors.Join(cmd.MarkFlagFilename("file", "hcl"), cmd.MarkFlagDirname("context")))
	return cmd
}

func addBuilderFlags(cmd *cobra.Command, b *templatebuild.Builder) {
	cmd.Flags().BoolVar(&b.NoCache, "no-cache", false, "run every step again, and read a registry's layers again")
	cmd.Flags().StringVar(&b.Arch, "arch", runtime.GOARCH, "the nodes' architecture, which a local image must have")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("arch", cobra.FixedCompletions([]string{"amd64", "arm64"}, cobra.ShellCompDirectiveNoFileComp)))
}

func newTemplateImportCommand() *cobra.Command {
	var builder templatebuild.Builder
	var parallel int
	cmd := &cobra.Command{
		Use:   "import LIST.jsonl",
		Short: "Build a whole list of templates",
		Long: `Import builds a template for each line of a list, several at once. LIST.jsonl may be - for stdin.

  {"name": "py", "image": "python:3.13"}
  {"name": "app", "dockerfile": "app/Dockerfile", "args": {"VERSION": "2"}}
  {"name": "db", "file": "db.hcl"}

Paths start at the list's directory. A template that the cluster has from the same request is
skipped, so the same command goes on after an interruption. A failure is reported with its
line and stops nothing. Import exits 1 unless every template is there at the end.`,
		Args: cobra.MatchAll(wantArgs(1, 1), func(*cobra.Command, []string) error {
			if parallel < 1 {
				return errors.New("--parallel must be at least 1")
			}
			return nil
		}),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			builder.Client = client
			summary, err := templatebuild.Import(cmd.Context(), &builder, args[0], parallel, cmd.ErrOrStderr())
			if summary == nil {
				return err
			}
			return reportImport(cmd, summary, err)
		}),
	}
	cmd.Flags().IntVar(&parallel, "parallel", 8, "builds at once")
	addBuilderFlags(cmd, &builder)
	return cmd
}

// reportImport prints the summary, and returns how the command ends.
func reportImport(cmd *cobra.Command, s *templatebuild.Summary, stopped error) error {
	rows := [][]string{{"built", strconv.Itoa(s.Built)}, {"skipped", strconv.Itoa(s.Skipped)}}
	rows = appendCount(rows, "duplicates", s.Duplicates)
	rows = appendCount(rows, "unfinished", s.Unfinished)
	rows = appendCount(rows, "failed", s.Failed)
	for _, f := range s.Failures {
		rows = append(rows, []string{" ", console.OneLine(f.String())})
	}
	switch err := printValue(cmd, s, rows); {
	case stopped != nil:
		return fmt.Errorf("%w; run the same command again to go on", stopped)
	case err == nil && s.Failed > 0:
		return fmt.Errorf("%d of %d lines failed; the same command tries them again", s.Failed, s.Lines)
	default:
		return err
	}
}
