// Command paddock-sentry is the kernel of a gVisor sandbox. The driver starts one for each.
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

const usage = `Usage: paddock-sentry COMMAND

  version       print the version of gVisor that this program contains
  gpu-drivers   list the versions of NVIDIA's driver that it supports
  run, filter   are for the driver alone
`

func main() {
	nvidiaDriver := flag.String("nvidia-driver", "", "")
	flag.Usage = func() { fmt.Fprint(os.Stderr, usage) }
	flag.Parse()
	var err error
	switch flag.Arg(0) {
	case protocol.CommandRun:
		err = sentry.Run(*nvidiaDriver)
	case protocol.CommandFilter:
		err = sentry.PrintFilter(os.Stdin, os.Stdout)
	case protocol.CommandVersion:
		fmt.Println(protocol.VersionPrefix + sentry.GVisorVersion())
	case "gpu-drivers":
		for _, version := range sentry.GPUDrivers() {
			fmt.Println(version)
		}
	default:
		flag.Usage()
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "paddock-sentry:", err)
		os.Exit(1)
	}
}
