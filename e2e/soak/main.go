// Soak runs episodes under faults on a cluster that it starts and removes. CONTRIBUTING.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/e2e/internal/soak"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

func main() {
	config := soak.Config{Log: os.Stderr}
	flag.IntVar(&config.Episodes, "episodes", 10_000, "the least number of episodes")
	flag.Uint64Var(&config.Seed, "seed", uint64(rand.Uint32()), "decides the episodes and the faults")
	flag.IntVar(&config.Parallel, "parallel", 50, "the most episodes at once")
	flag.DurationVar(&config.LongestPause, "pause", time.Minute, "the longest pause between two commands")
	flag.IntVar(&config.WatchdogSeconds, "watchdog", 30, "the nodes' watchdog_seconds")
	flag.IntVar(&config.Oversubscription, "load", 6, "runnable sandboxes for each core; 0 is as many as -parallel makes")
	flag.DurationVar(&config.Calm, "calm", 15*time.Second, "the time without faults after each stage")
	flag.StringVar(&config.BinDir, "bin", "bin", "the `directory` of Paddock's programs")
	flag.Parse()
	if err := run(config); err != nil {
		fmt.Fprintln(os.Stderr, "soak:", err)
		os.Exit(1)
	}
}

func run(config soak.Config) (err error) {
	if flag.NArg() > 0 {
		return fmt.Errorf("%q is not a flag", flag.Arg(0))
	}
	// The clients' libraries would take settings that are meant for another cluster.
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); devcluster.Foreign(entry) {
			_ = os.Unsetenv(name)
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// Ctrl-C also ends a `tee` that reads our output, and a write to it must not end the clean-up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	if config.Dir, err = os.MkdirTemp("", "paddock-soak-"); err != nil {
		return err
	}
	report, err := soak.Run(ctx, config)
	if report != nil {
		fmt.Print(report)
		if len(report.Problems) > 0 {
			err = errors.Join(err, errors.New("the run found problems"))
		}
	}
	if err != nil && os.Remove(config.Dir) != nil {
		return fmt.Errorf("%w\nthe logs and results are in %s", err, config.Dir)
	}
	return errors.Join(err, os.RemoveAll(config.Dir))
}
