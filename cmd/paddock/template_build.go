package main

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/templatebuild"
	"github.com/paddock-rl/paddock/internal/templatefile"
)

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
