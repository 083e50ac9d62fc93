package main

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/leaseio"
)

func newPortForwardCommand() *cobra.Command {
	var forwards []leaseio.Forward
	return &cobra.Command{
		Use:   "port-forward LEASE [LOCAL:]PORT...",
		Short: "Reach servers in a sandbox through local ports",
		Long: "Port-forward listens on 127.0.0.1 and passes each connection to PORT in the sandbox. LOCAL is PORT\n" +
			"unless given, and 0 picks a free one. It keeps the lease alive, and runs until Ctrl-C or the lease's end.",
		Example: "  paddock port-forward $id 8000 0:5432",
		Args: cobra.MatchAll(wantArgs(2, -1), func(_ *cobra.Command, args []string) (err error) {
			forwards, err = parseForwards(args[1:])
			return err
		}),
		ValidArgsFunction: completeLease,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			return leaseio.Lease{Client: client, ID: args[0]}.ForwardPorts(cmd.Context(), forwards, func(listening []leaseio.Forward) error {
				return printValue(cmd, listening, rowsOf(listening, func(f leaseio.Forward) []string {
					return []string{fmt.Sprintf("%s -> %d", f.Local, f.Port)}
				}))
			})
		}),
	}
}

func parseForwards(args []string) (forwards []leaseio.Forward, err error) {
	for _, arg := range args {
		localText, portText, found := strings.Cut(arg, ":")
		if !found {
			portText = localText
		}
		local, localErr := strconv.ParseUint(localText, 10, 16)
		port, portErr := strconv.ParseUint(portText, 10, 16)
		if localErr != nil || portErr != nil || port == 0 {
			return nil, fmt.Errorf("%q is not PORT or LOCAL:PORT, with ports from 1 to 65535", arg)
		}
		forwards = append(forwards, leaseio.Forward{Local: fmt.Sprint("127.0.0.1:", local), Port: uint16(port)})
	}
	return forwards, nil
}
