// Package program is the main function that the benchmark, the compatibility run and the soak share.
package program

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/paddock-rl/paddock/internal/devcluster"
)

// Main calls run with a context that a signal cancels, and exits with 1 if it fails. Neither a second
// Ctrl-C nor a closed stdout ends the program, since run must remove the cluster that it has started.
func Main(name string, run func(context.Context) error) {
	devcluster.UnsetForeignEnv()
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		os.Exit(1)
	}
}
