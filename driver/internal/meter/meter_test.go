package meter_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/usage"
)

var began = time.Date(2030, 1, 31, 23, 0, 0, 0, time.UTC)

// node is a meter with a clock of the test's, and the store that it sends to.
type node struct {
	*meter.Meter
	config   meter.Config
	storeDir string
	now      time.Time
}

func newNode(t require.TestingT, dir string) *node {
	n := &node{storeDir: filepath.Join(dir, "store"), now: began}
	blobs, err := store.Open(context.Background(), n.storeDir)
	require.NoError(t, err)
	n.config = meter.Config{
		Dir: filepath.Join(dir, "usage"), Node: "n1", Archive: usage.Archive{Store: blobs}, Logger: hclog.NewNullLogger(),
		Now: func() time.Time { return n.now },
	}
	n.open(t)
	return n
}

func (n *node) open(t require.TestingT) {
	var err error
	n.Meter, err = meter.Open(n.config)
	require.NoError(t, err)
}

func (n *node) pass(d time.Duration) { n.now = n.now.Add(d) }

func (n *node) stored(t require.TestingT, since time.Time) (sum api.Consumption) {
	report, err := n.config.Archive.Sum(context.Background(), api.UsageQuery{Tenant: "t", Since: since, Until: n.now.Add(time.Hour)})
	require.NoError(t, err)
	for _, row := range report.Rows {
		sum.Add(row.Used)
	}
	return sum
}

func (n *node) settle(t require.TestingT) api.Consumption {
	require.NoError(t, n.Flush())
	require.NoError(t, n.Send(context.Background()))
	return n.stored(t, began)
}

func placement(id string) usage.Subject {
	return usage.Subject{Tenant: "t", Pool: "p", Lease: id, Epoch: 1}
}

func TestAStayIsChargedForItsOwnTimeAlone(t *testing.T) {
	n, pool := newNode(t, t.TempDir()), meter.Pool{Tenant: "t", Name: "p"}
	n.SetUnleased(map[meter.Pool]int{pool: 2})
	n.pass(10 * time.Second)
	n.SetUnleased(map[meter.Pool]int{pool: 1})
	a := n.Begin(placement("l"), true, meter.Reading{Sandbox: "a", CPU: time.Minute, Slept: time.Hour, MemoryBytes: 1 << 30})
	n.pass(4 * time.Second)
	a.Sample(meter.Reading{Sandbox: "a", CPU: time.Minute + 3*time.Second, Slept: time.Hour, MemoryBytes: 3 << 30})
	n.SetUnleased(nil)
	n.pass(10 * time.Second)
	a.Swap(meter.Reading{Sandbox: "a", CPU: time.Minute + 3*time.Second, Slept: time.Hour + 10*time.Second, MemoryBytes: 3 << 30},
		meter.Reading{Sandbox: "b", CPU: time.Second})
	a.Sample(meter.Reading{Sandbox: "a", CPU: time.Hour}) // overtaken by the reset
	n.pass(time.Second)
	a.Swap(meter.Reading{Sandbox: "b", CPU: 2 * time.Second}, meter.Reading{}) // it fails
	n.pass(5 * time.Second)

	want := api.Consumption{Leases: 1, Resets: 1, SlotSeconds: 20, StandbySeconds: 15, CPUSeconds: 4, MemoryGiBSeconds: 38, StandbyGiBSeconds: 30}
	require.Equal(t, want, a.End(meter.Reading{}))
	n.pass(time.Minute)
	require.Equal(t, want, a.End(meter.Reading{}))
	want.UnleasedSeconds = 24
	require.Equal(t, want, n.settle(t))
}

// A driver that dies having written its journal loses nothing, and one that dies sooner counts nothing twice.
func TestNoDeathOfADriverCountsAnythingTwice(t *testing.T) {
	root := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(root, "")
		require.NoError(t, err)
		n, lossless, ids := newNode(t, dir), rapid.Bool().Draw(t, "lossless"), 0
		require.NoError(t, n.Flush())
		type lease struct {
			id      string
			reading meter.Reading
			account *meter.Account
		}
		sandbox := func() meter.Reading { ids++; return meter.Reading{Sandbox: fmt.Sprint(ids), CPU: time.Minute} }
		var live []*lease
		var truth api.Consumption
		for _, step := range rapid.SliceOfN(rapid.SampledFrom([]string{"begin", "work", "reset", "end", "flush", "send", "die"}), 5, 25).Draw(t, "steps") {
			switch {
			case step == "begin" || len(live) == 0:
				l := &lease{reading: sandbox()}
				l.id, l.account = l.reading.Sandbox, n.Begin(placement(l.reading.Sandbox), true, l.reading)
				live, truth.Leases = append(live, l), truth.Leases+1
			case step == "work":
				d := time.Duration(rapid.IntRange(1, 3000).Draw(t, "seconds")) * time.Second
				n.pass(d)
				for _, l := range live {
					l.reading.CPU += time.Second
					truth.Add(api.Consumption{SlotSeconds: d.Seconds(), CPUSeconds: 1})
				}
				live[0].account.Sample(live[0].reading)
			case step == "reset":
				next := sandbox()
				live[0].account.Swap(live[0].reading, next)
				live[0].reading, truth.Resets = next, truth.Resets+1
			case step == "end":
				live[0].account.End(live[0].reading)
				live[0].account.Close()
				live = live[1:]
			case step == "flush":
				require.NoError(t, n.Flush())
			case step == "send":
				require.NoError(t, n.Send(t.Context()))
			default:
				if lossless {
					n.Note()
				}
				n.open(t)
				for _, l := range live {
					l.account = n.Resume(placement(l.id), l.reading)
				}
				require.NoError(t, n.Flush())
			}
		}
		for _, l := range live {
			l.account.Sample(l.reading)
		}
		got := n.settle(t)
		if lossless {
			require.Equal(t, truth, got)
		}
		require.True(t, got.Leases <= truth.Leases && got.Resets <= truth.Resets && got.CPUSeconds <= truth.CPUSeconds && got.SlotSeconds <= truth.SlotSeconds,
			"%+v is more than %+v", got, truth)
	})
}

func TestTheTimeWithNoDriverCountsOnlyForASandboxThatOutlivedIt(t *testing.T) {
	n, asleep := newNode(t, t.TempDir()), meter.Reading{Sandbox: "a", MemoryBytes: 1 << 30, Slept: time.Minute, Asleep: true}
	n.Begin(placement("kept"), true, asleep)
	n.Begin(placement("lost"), true, meter.Reading{Sandbox: "b"})
	require.NoError(t, n.Flush())
	n.pass(2 * time.Hour)
	n.open(t)
	n.Resume(placement("kept"), meter.Reading{Sandbox: "a", MemoryBytes: 1 << 30})
	n.Resume(placement("lost"), meter.Reading{})
	require.EqualValues(t, 2, n.settle(t).Leases)
	require.Equal(t, api.Consumption{SlotSeconds: 7200, StandbySeconds: 7200, MemoryGiBSeconds: 7200, StandbyGiBSeconds: 7200}, n.stored(t, n.now))
}

func TestBatchesWaitForAStoreThatIsDown(t *testing.T) {
	n := newNode(t, t.TempDir())
	obstacle := filepath.Join(n.storeDir, "usage")
	require.NoError(t, os.WriteFile(obstacle, nil, 0o600))
	const leases = 5001
	for i := range leases {
		a := n.Begin(placement(fmt.Sprint(i)), true, meter.Reading{})
		a.End(meter.Reading{})
		if a.Close(); i == leases-2 {
			require.NoError(t, n.Flush())
		}
	}
	require.NoError(t, n.Flush())
	require.Error(t, n.Send(t.Context()))
	require.Positive(t, n.Backlog())

	require.NoError(t, os.Remove(obstacle))
	n.config.CheckStore = func(context.Context) error { return os.ErrInvalid }
	n.open(t)
	require.ErrorIs(t, n.Send(t.Context()), os.ErrInvalid)

	n.config.CheckStore = nil
	n.open(t)
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { n.Run(ctx) })
	defer running.Wait()
	defer stop()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		require.EqualValues(t, leases, n.stored(t, began).Leases)
	}, 2*time.Minute, 100*time.Millisecond)
	files, err := filepath.Glob(filepath.Join(obstacle, "t/2030-01-31/23-n1-*.jsonl"))
	require.NoError(t, err)
	require.Len(t, files, 2, "a full batch, and the open one")
}

func TestATornJournalOpensAndALaterOneDoesNot(t *testing.T) {
	n := newNode(t, t.TempDir())
	n.Begin(placement("l"), true, meter.Reading{})
	require.NoError(t, n.Flush())
	path := filepath.Join(n.config.Dir, "journal.jsonl")
	whole, err := os.ReadFile(path)
	require.NoError(t, err)
	for _, torn := range []string{string(whole) + `{"tenant":"t","ba`, string(whole[:10]), ""} {
		require.NoError(t, os.WriteFile(path, []byte(torn), 0o600))
		n.open(t)
		n.Resume(placement("l"), meter.Reading{})
		require.Equal(t, api.Consumption{Leases: 1}, n.settle(t))
	}
	require.NoError(t, os.WriteFile(path, []byte(`{"version":2}`), 0o600))
	_, err = meter.Open(n.config)
	require.ErrorIs(t, err, statefile.ErrNewer)
}
