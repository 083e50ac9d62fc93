// Command paddock-guest is PID 1 of every sandbox. It serves the host on its stdin and stdout.
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/paddock-rl/paddock/internal/guest/agent"
)

func main() {
	var config agent.Config
	flag.IntVar(&config.MemoryMB, "memory-mb", 0, "kill the largest process when the sandbox uses this much memory (0: never)")
	flag.IntVar(&config.Processes, "processes", 0, "how many processes and threads each user may have (0: no limit)")
	flag.IntVar(&config.CgroupFD, "cgroup-fd", 0, "start commands in the cgroup v2 directory that is open as this descriptor (0: none)")
	flag.IntVar(&config.KernelLogFD, "kernel-log-fd", 0, "name the processes that are killed for memory from the /dev/kmsg that is open as this descriptor (0: none)")
	flag.IntVar(&config.SteerFD, "steer-fd", 0, "listen for allowed names through the BPF map that is open as this descriptor (0: none)")
	exists := flag.Bool("exists", false, "instead of serving, answer each NUL-terminated path on stdin with a digit, which is 0 if it is missing")
	flag.Parse()
	if flag.NArg() > 0 || min(config.MemoryMB, config.Processes, config.CgroupFD, config.KernelLogFD, config.SteerFD) < 0 {
		flag.Usage()
		os.Exit(2)
	}
	var err error
	if *exists {
		err = agent.Exists(os.Stdin, os.Stdout)
	} else {
		err = agent.Run(config)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "paddock-guest:", err)
		os.Exit(1)
	}
}
