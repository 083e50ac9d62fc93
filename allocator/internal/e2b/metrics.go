package e2b

import (
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
)

const (
	// sampleTime is how long the use of CPU is measured for.
	sampleTime = 100 * time.Millisecond
	// sampleAge is how far back a sample still counts: E2B takes one every 5 s.
	sampleAge = 5
)

type metric struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	// MemCache is required, and is not measured apart from MemUsed.
	MemCache  int64 `json:"memCache"`
	DiskUsed  int64 `json:"diskUsed"`
	DiskTotal int64 `json:"diskTotal"`
}

// metrics gives one sample, taken now. No history is kept, so a period in the past has none.
func metrics(c call) (int, any, error) {
	lease, err := c.sandbox()
	if err != nil {
		return 0, nil, err
	}
	start, err := c.number("start", 0, 0, math.MaxInt64)
	if err != nil {
		return 0, nil, err
	}
	end, err := c.number("end", math.MaxInt64, start, math.MaxInt64)
	if err != nil {
		return 0, nil, err
	}
	now := time.Now().Unix()
	if lease.State == api.StatePaused || start > now || end < now-sampleAge {
		return http.StatusOK, []metric{}, nil
	}
	before, err := c.api.Usage(c.Context(), lease.ID)
	if err != nil {
		return 0, nil, err
	}
	began := time.Now()
	_ = clock.Sleep(c.Context(), sampleTime)
	usage, err := c.api.Usage(c.Context(), lease.ID)
	available := time.Since(began).Seconds() * 1000 * float64(max(usage.VCPUs, 1))
	at := min(now, end)
	return http.StatusOK, []metric{{
		Timestamp: time.Unix(at, 0).UTC(), TimestampUnix: at,
		CPUCount: usage.VCPUs, CPUUsedPct: min(max(100*float64(usage.CPUMS-before.CPUMS)/available, 0), 100),
		MemUsed: usage.MemoryBytes, MemTotal: usage.MemoryLimitBytes, DiskUsed: usage.DiskBytes, DiskTotal: usage.DiskLimitBytes,
	}}, err
}

// number reads a whole number from the query.
func (c call) number(name string, fallback, least, most int64) (int64, error) {
	text := c.URL.Query().Get(name)
	if text == "" {
		return fallback, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least || n > most {
		return 0, api.Errorf(api.CodeInvalid, "%s must be a whole number from %d to %d, not %.30q", name, least, most, text)
	}
	return n, nil
}
