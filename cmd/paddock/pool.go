package main

import (
	"cmp"
	"context"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
)

func newPoolCommand() *cobra.Command {
	return newParentCommand("pool", "Look at the pools of slots",
		newListCommand("List the pools, and how many of their slots are warm and leased", listPools))
}

func listPools(ctx context.Context, client *api.Client, _ []string) (view, error) {
	pools, err := client.Pools(ctx)
	rows := [][]string{{"NAME", "RUNTIME", "TEMPLATE", "SLOTS", "WARM", "LEASED", "WAITING"}}
	elastic := slices.ContainsFunc(pools, func(p api.Pool) bool { return p.Scaling != nil })
	if elastic {
		rows[0] = append(rows[0], "MIN", "MAX", "DESIRED", "BLOCKED")
	}
	for _, p := range pools {
		row := []string{
			p.Name, p.Runtime, p.Template,
			strconv.Itoa(p.Slots), strconv.Itoa(p.Warm), strconv.Itoa(p.Leased), strconv.Itoa(p.Waiting),
		}
		if s := p.Scaling; s != nil {
			row = append(row, strconv.Itoa(s.Min), strconv.Itoa(s.Max), strconv.Itoa(s.Desired), cmp.Or(s.Blocked, "-"))
		} else if elastic {
			row = append(row, "-", "-", "-", "-")
		}
		rows = append(rows, row)
	}
	return view{api.PoolList{Pools: pools}, rows}, err
}
