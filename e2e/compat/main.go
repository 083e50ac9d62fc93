// Compat runs real projects' test suites on the host's kernel and in a sandbox, and compares each test.
// docs/reference/performance.md has the method, and docs/reference/runtimes.md explains each difference.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/e2e/internal/program"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

type options struct{ files, only, logs, bin string }

func main() {
	log.SetFlags(0)
	var o options
	flag.StringVar(&o.files, "files", "", "the `directory` with the suites, which 'make compat' fetches and passes")
	flag.StringVar(&o.only, "only", "", "run only these `suites`, separated by commas")
	flag.StringVar(&o.logs, "logs", "bin/compat-logs", "the `directory` that gets each suite's output")
	flag.StringVar(&o.bin, "bin", "bin", "the `directory` of Paddock's programs")
	flag.Parse()
	if flag.NArg() > 0 || !filepath.IsAbs(o.files) {
		log.Fatal("compat: run 'make compat', and name suites with COMPAT='-only NAME'")
	}
	program.Main("compat", func(ctx context.Context) error { return run(ctx, o) })
}

func run(ctx context.Context, o options) error {
	chosen, err := choose(o.only)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(o.logs, 0o755); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "paddock-compat-")
	if err != nil {
		return err
	}
	log.Print("Starting a cluster")
	cluster, err := devcluster.Start(ctx, devcluster.Config{Dir: filepath.Join(dir, "cluster"), BinDir: o.bin, Slots: 1, Spares: -1})
	if err != nil {
		return errors.Join(err, os.RemoveAll(dir))
	}
	err = runSuites(ctx, o, chosen, cluster, dir)
	if stopErr := cluster.Stop(); stopErr != nil {
		return errors.Join(err, fmt.Errorf("stop the cluster in %s: %w", dir, stopErr))
	}
	return errors.Join(err, os.RemoveAll(dir))
}

func choose(only string) (chosen []suite, err error) {
	if only == "" {
		return suites, nil
	}
	for name := range strings.SplitSeq(only, ",") {
		i := slices.IndexFunc(suites, func(s suite) bool { return s.name == name })
		if i < 0 {
			return nil, fmt.Errorf("-only: there is no suite %q: docs/reference/performance.md lists them", name)
		}
		chosen = append(chosen, suites[i])
	}
	return chosen, nil
}

// runSuites goes on after a suite that fails, and returns all that went wrong.
func runSuites(ctx context.Context, o options, chosen []suite, cluster *devcluster.Cluster, dir string) error {
	onHost, err := newHost(ctx, o.files, dir)
	if err != nil {
		return err
	}
	inSandbox, err := newSandbox(ctx, cluster, o.files, dir)
	if err != nil {
		return err
	}
	var problems error
	var allTests, allAgree int
	for _, s := range chosen {
		log.Printf("Running %s", s.name)
		c := comparison{suite: s.name}
		logs := filepath.Join(o.logs, s.name)
		var sides errgroup.Group
		sides.Go(func() (err error) {
			c.host, err = runSide(ctx, s, onHost.run, logs+".host")
			return err
		})
		sides.Go(func() (err error) {
			c.sandbox, err = runSide(ctx, s, inSandbox.run, logs+".sandbox")
			return err
		})
		err := sides.Wait()
		if ctx.Err() != nil {
			return errors.Join(problems, context.Cause(ctx))
		}
		if err != nil {
			problems = errors.Join(problems, err)
			continue
		}
		agree, unknown := c.report(os.Stdout, knownList)
		allTests += len(c.tests())
		allAgree += agree
		if unknown > 0 {
			problems = errors.Join(problems, fmt.Errorf("%s: e2e/compat/known.txt lacks %d of the differences: see %s.*", s.name, unknown, logs))
		}
	}
	if allTests > 0 {
		fmt.Println("In all:", share(allAgree, allTests))
	}
	return problems
}

// runSide runs a suite on one side, and keeps its output in two files whose names start with logs.
func runSide(ctx context.Context, s suite, run func(context.Context, suite) (output, error), logs string) (results, error) {
	out, err := run(ctx, s)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Base(logs), err)
	}
	if err := errors.Join(os.WriteFile(logs+".results", out.results, 0o644), os.WriteFile(logs+".log", out.log, 0o644)); err != nil {
		return nil, err
	}
	found, err := s.parse(out.results)
	if err == nil && found.count(passed) == 0 {
		// A suite that cannot even start would otherwise agree with itself.
		err = errors.New("no test passed")
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w: see %s.*", s.name, err, logs)
	}
	return found, nil
}
