package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/usage"
)

func newUsageCommand() *cobra.Command {
	var (
		query      api.UsageQuery
		rates      usage.Rates
		pricesFile string
		allTenants bool
	)
	cmd := &cobra.Command{
		Use:   "usage",
		Short: "Sum what leases have used, and what that cost",
		Long: "Sum what leases have used over whole hours. The figures lag by up to a minute.\n\n" +
			"A trajectory is a lease's start or a reset. IDLE is the share of the cost, or without prices of the slots' time,\n" +
			"that went on unleased slots and on standby.",
		Example:           "  paddock usage --since 7d --by label:experiment --slot-hour 0.02",
		Args:              wantArgs(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, _ []string) error {
			prices, err := readPrices(pricesFile, rates)
			if err != nil {
				return err
			}
			if allTenants || query.Tenant == "" && slices.Contains(query.By, api.ByTenant) {
				query.Tenant = api.AllTenants
			}
			return showUsage(cmd, client, query, prices)
		}),
	}
	flags := cmd.Flags()
	flags.Var(momentFlag(&query.Since), "since", "the period's start, as a day in UTC, a time, or an age like 12h or 7d (default: a day before its end)")
	flags.Var(momentFlag(&query.Until), "until", "the period's end, in the same forms (default: now)")
	flags.StringArrayVar(&query.By, "by", []string{api.ByPool}, "sum by `WHAT`: pool, tenant, lease or label:KEY (repeatable); tenant implies --all-tenants")
	addLabelFlag(cmd, &query.Labels, "only leases with this label")
	addPoolFlag(cmd, &query.Pool, "only this pool")
	flags.StringVar(&query.Lease, "lease", "", "only the lease with this `id`")
	flags.StringVar(&query.Tenant, "tenant", "", "this `tenant`; another than the token's needs the scope admin")
	flags.BoolVar(&allTenants, "all-tenants", false, "every tenant; needs the scope admin")
	cmd.MarkFlagsMutuallyExclusive("tenant", "all-tenants")
	flags.Var(priceFlag(&rates.SlotHour), "slot-hour", "the price of a slot for an hour, leased or not")
	flags.Var(priceFlag(&rates.CPUHour), "cpu-hour", "the price of an hour of CPU time")
	flags.Var(priceFlag(&rates.GiBHour), "gib-hour", "the price of a GiB of memory in use for an hour")
	flags.StringVar(&pricesFile, "prices", "", "a JSON `file` of prices by pool; the three flags replace its defaults")
	return cmd
}

func readPrices(path string, rates usage.Rates) (prices usage.Prices, _ error) {
	if path != "" {
		text, err := os.ReadFile(path)
		if err == nil {
			prices, err = usage.ParsePrices(text)
		}
		if err != nil {
			return prices, fmt.Errorf("--prices %s: %w", path, err)
		}
	}
	prices.Default = rates.Or(prices.Default)
	return prices, prices.Validate()
}

func showUsage(cmd *cobra.Command, client *api.Client, query api.UsageQuery, prices usage.Prices) error {
	by := query.By
	query.By = append(slices.Clone(by), api.ByPool) // prices go by pool
	report, err := client.SumUsage(cmd.Context(), query)
	if err != nil {
		return err
	}
	lines, total, err := prices.Bill(by, report.Rows)
	if err != nil {
		return err
	}
	if wantJSON(cmd) {
		return printJSON(cmd, map[string]any{"since": report.Since, "until": report.Until, "rows": lines, "total": total})
	}

	rows := [][]string{nil}
	for _, name := range by {
		rows[0] = append(rows[0], strings.ToUpper(strings.TrimPrefix(name, api.ByLabel)))
	}
	rows[0] = append(rows[0], "TRAJECTORIES", "CPU-S", "GIB-S", "SLOT-S", "STANDBY-S", "UNLEASED-S", "IDLE")
	if total.Cost != nil {
		rows[0] = append(rows[0], "COST", "PER-MILLION")
	}
	for _, line := range lines {
		var names []string
		for _, name := range by {
			value, has := line.Group[name]
			if !has && line.Unleased {
				value = "(unleased)"
			}
			names = append(names, value)
		}
		rows = append(rows, append(names, usageCells(line)...))
	}
	rows = append(rows, slices.Concat([]string{"TOTAL"}, slices.Repeat([]string{" "}, len(by)-1), usageCells(total)))
	cmd.PrintErrf("From %s to %s\n", report.Since.Format(time.RFC3339), report.Until.Format(time.RFC3339))
	return printTable(cmd.OutOrStdout(), rows)
}

func usageCells(line usage.Line) []string {
	cells, used := []string{strconv.FormatInt(line.Trajectories, 10)}, line.Used
	for _, figure := range []float64{used.CPUSeconds, used.MemoryGiBSeconds, used.SlotSeconds, used.StandbySeconds, used.UnleasedSeconds} {
		cells = append(cells, fmt.Sprintf("%.1f", figure))
	}
	optional := func(format string, figure *float64, scale float64) string {
		if figure == nil {
			return ""
		}
		return fmt.Sprintf(format, *figure*scale)
	}
	cells = append(cells, optional("%.1f%%", line.IdleShare, 100))
	if line.Cost != nil {
		cells = append(cells, optional("%.4f", line.Cost, 1), optional("%.2f", line.CostPerMillion, 1))
	}
	return cells
}

// momentFlag takes a day, a time, or how long ago.
func momentFlag(into *time.Time) funcFlag {
	return funcFlag{"WHEN", func(text string) error {
		for _, layout := range []string{time.DateOnly, time.RFC3339} {
			if at, err := time.Parse(layout, text); err == nil {
				*into = at
				return nil
			}
		}
		age, err := time.ParseDuration(text)
		if number, inDays := strings.CutSuffix(text, "d"); inDays {
			var days uint64
			days, err = strconv.ParseUint(number, 10, 14)
			age = time.Duration(days) * 24 * time.Hour
		}
		if err != nil || age < 0 {
			return errors.New("write it like 2030-01-31, 2030-01-31T12:00:00Z, 12h or 7d")
		}
		*into = time.Now().Add(-age)
		return nil
	}}
}

func priceFlag(into **float64) funcFlag {
	return funcFlag{"price", func(text string) error {
		price, err := strconv.ParseFloat(text, 64)
		if err != nil {
			return errors.New("write it as a number, with no currency")
		}
		*into = &price
		return nil
	}}
}
