// Command nomad-driver-paddock is Paddock's task driver. Nomad starts it from its plugin directory.
package main

import "github.com/paddock-rl/paddock/plugins/internal/taskdriver"

func main() {
	taskdriver.Serve()
}
