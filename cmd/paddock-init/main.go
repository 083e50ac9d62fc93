// Command paddock-init is PID 1 of every microVM. It mounts the root, and runs the agent in it.
package main

import (
	"fmt"
	"os"

	"github.com/paddock-rl/paddock/internal/guest/machine"
)

func main() {
	fmt.Fprintln(os.Stderr, "paddock-init:", machine.Run())
	os.Exit(1)
}
