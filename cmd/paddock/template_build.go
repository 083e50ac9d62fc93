package main

import (
	"context"
	"errors"
	"io"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/templatefile"
)

func newTemplateBuildCommand() *cobra.Command {
	var entry templateEntry
	var builder templateBuilder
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
			case entry.sources() != 1:
				return errors.New("give exactly one of --image, --dockerfile and --file")
			case entry.Image != "" && (entry.Context != "" || entry.Target != "" || entry.Args != nil):
				return errors.New("--context, --build-arg and --target are for a Dockerfile, not for --image")
			}
			return api.CheckName("NAME", entry.Name)
		}),
		ValidArgsFunction: completeTemplate,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, _ []string) error {
			builder.client = client
			log := &lineWriter{each: func(line string) { cmd.PrintErrln(line) }}
			built, err := buildTemplate(cmd.Context(), &builder, entry, log)
			if mistakes, ok := errors.AsType[*templatefile.FileError](err); ok {
				_, _ = io.WriteString(log, mistakes.Report())
				err = exitStatus(exitFailed)
			}
			log.flush()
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
	flags.Var(pairsFlag{into: &entry.Args, fromEnv: true}, "build-arg", "set an ARG; a bare KEY passes on ours (repeatable)")
	flags.StringVar(&entry.Target, "target", "", "the stage to build (default: the last)")
	builder.addFlags(cmd)
	cobra.CheckErr(errors.Join(cmd.MarkFlagFilename("file", "hcl"), cmd.MarkFlagDirname("context")))
	return cmd
}

func buildTemplate(ctx context.Context, builder *templateBuilder, entry templateEntry, log io.Writer) (api.Template, error) {
	plan, err := builder.plan(ctx, entry)
	if err != nil {
		return api.Template{}, err
	}
	return builder.build(ctx, plan, log)
}
