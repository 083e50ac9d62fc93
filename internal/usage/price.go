package usage

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/strictjson"
)

// Rates are prices in any one currency. One that is nil is not given.
type Rates struct {
	SlotHour *float64 `json:"slot_hour,omitempty"`
	CPUHour  *float64 `json:"cpu_hour,omitempty"`
	GiBHour  *float64 `json:"gib_hour,omitempty"`
}

// Or returns r, with the rates of fallback in place of those that are not given.
func (r Rates) Or(fallback Rates) Rates {
	return Rates{cmp.Or(r.SlotHour, fallback.SlotHour), cmp.Or(r.CPUHour, fallback.CPUHour), cmp.Or(r.GiBHour, fallback.GiBHour)}
}

func (r Rates) validate(prefix string) error {
	for i, rate := range []*float64{r.SlotHour, r.CPUHour, r.GiBHour} {
		if rate != nil && (math.IsNaN(*rate) || *rate < 0 || *rate > 1e15) {
			return fmt.Errorf("the price %s%s must be from 0 to 1e15, not %v", prefix, []string{"slot_hour", "cpu_hour", "gib_hour"}[i], *rate)
		}
	}
	return nil
}

// Prices is the operator's rates: those of any pool, and those that some pools have instead.
type Prices struct {
	Default Rates            `json:"default"`
	Pools   map[string]Rates `json:"pools,omitempty"`
}

// Validate returns an error that names the price at fault.
func (p Prices) Validate() error {
	err := p.Default.validate("")
	for _, pool := range slices.Sorted(maps.Keys(p.Pools)) {
		err = cmp.Or(err, p.Pools[pool].validate(fmt.Sprintf("pools.%.60s.", pool)))
	}
	return err
}

// Line is a sum with what follows from it. A figure that is not defined is nil.
type Line struct {
	api.UsageRow
	// Trajectories counts the episodes: one for each lease, and one more for each reset.
	Trajectories int64 `json:"trajectories"`
	// IdleCost is the part of Cost that went on unleased slots, and on slots and memory in standby.
	Cost           *float64 `json:"cost"`
	IdleCost       *float64 `json:"idle_cost"`
	CostPerMillion *float64 `json:"cost_per_million"`
	// IdleShare is IdleCost over Cost. Without prices it is the same share of the slots' time.
	IdleShare *float64 `json:"idle_share"`
}

// Bill prices rows that are grouped by pool and by the names in by, and returns their sums grouped by those names alone.
func (p Prices) Bill(by []string, rows []api.UsageRow) (lines []Line, total Line, _ error) {
	priced := p.Default != Rates{} || len(p.Pools) > 0
	sums, all := map[string]*bill{}, bill{row: api.UsageRow{Group: map[string]string{}}}
	for _, row := range rows {
		pool := row.Group[api.ByPool]
		rates := p.Pools[pool].Or(p.Default)
		if !priced {
			rates.SlotHour = new(1.0)
		} else if rates == (Rates{}) {
			return nil, total, fmt.Errorf("pool %q has no price; give it one, or give a default", pool)
		}
		group := maps.Clone(row.Group)
		if !slices.Contains(by, api.ByPool) {
			delete(group, api.ByPool)
		}
		empty := api.UsageRow{Group: group, Unleased: row.Unleased}
		key := keyOf(by, empty)
		if sums[key] == nil {
			sums[key] = &bill{row: empty}
		}
		sums[key].add(row.Used, rates)
		all.add(row.Used, rates)
	}
	lines = []Line{}
	for _, key := range slices.Sorted(maps.Keys(sums)) {
		lines = append(lines, sums[key].line(priced))
	}
	return lines, all.line(priced), nil
}

type bill struct {
	row        api.UsageRow
	cost, idle float64
}

func (b *bill) add(used api.Consumption, rates Rates) {
	perSecond := func(rate *float64) float64 { return *cmp.Or(rate, new(0.0)) / 3600 }
	slot, cpu, memory := perSecond(rates.SlotHour), perSecond(rates.CPUHour), perSecond(rates.GiBHour)
	b.row.Used.Add(used)
	b.cost += slot*(used.SlotSeconds+used.UnleasedSeconds) + memory*used.MemoryGiBSeconds + cpu*used.CPUSeconds
	b.idle += slot*(used.StandbySeconds+used.UnleasedSeconds) + memory*used.StandbyGiBSeconds
}

func (b *bill) line(priced bool) Line {
	line := Line{UsageRow: b.row, Trajectories: b.row.Used.Leases + b.row.Used.Resets}
	if b.cost > 0 {
		line.IdleShare = new(b.idle / b.cost)
	}
	if priced {
		line.Cost, line.IdleCost = new(b.cost), new(b.idle)
		if line.Trajectories > 0 {
			line.CostPerMillion = new(b.cost / float64(line.Trajectories) * 1e6)
		}
	}
	return line
}

// ParsePrices reads a file of prices, which is one JSON object.
func ParsePrices(text []byte) (prices Prices, _ error) {
	if err := strictjson.DecodeObject("it", text, &prices); err != nil {
		return prices, err
	}
	if prices.Default == (Rates{}) && len(prices.Pools) == 0 {
		return prices, errors.New(`it has no price; write it like {"default": {"slot_hour": 0.02}}`)
	}
	return prices, nil
}
