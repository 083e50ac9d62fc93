// Soak runs episodes under faults on a cluster that it starts and removes. CONTRIBUTING.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"time"

	"github.com/paddock-rl/paddock/e2e/internal/program"
	"github.com/paddock-rl/paddock/e2e/internal/soak"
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
	program.Main("soak", func(ctx context.Context) error { return run(ctx, config) })
}

func run(ctx context.Context, config soak.Config) (err error) {
	if flag.NArg() > 0 {
		return fmt.Errorf("%q is not a flag", flag.Arg(0))
	}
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
