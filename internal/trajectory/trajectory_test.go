package trajectory_test

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/trajectory"
)

// node is a spool and the store that it sends to.
type node struct {
	trajectory.SpoolConfig
	storeDir string
	spool    *trajectory.Spool
	stop     func()
}

func newNode(t *testing.T, placementBytes int64) *node {
	n := &node{storeDir: t.TempDir(), stop: func() {}}
	blobs, err := store.Open(t.Context(), n.storeDir)
	require.NoError(t, err)
	n.SpoolConfig = trajectory.SpoolConfig{
		Dir: t.TempDir(), Archive: trajectory.Archive{Store: blobs}, Logger: hclog.NewNullLogger(),
		PlacementBytes: placementBytes, SendEvery: 4 * time.Millisecond,
	}
	n.open(t)
	t.Cleanup(func() { n.stop() })
	return n
}

func (n *node) open(t require.TestingT) {
	var err error
	n.spool, err = trajectory.OpenSpool(n.SpoolConfig)
	require.NoError(t, err)
}

func (n *node) run() {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	spool := n.spool
	running.Go(func() { spool.Run(ctx) })
	n.stop = func() { cancel(); running.Wait(); spool.Close() }
}

func (n *node) read(t require.TestingT, lease string) (records []api.Record) {
	unsent, err := n.spool.Unsent("t", lease)
	require.NoError(t, err)
	var lines strings.Builder
	require.NoError(t, n.Archive.Copy(context.Background(), &lines, "t", lease, unsent))
	for line := range strings.Lines(lines.String()) {
		var record api.Record
		require.NoError(t, json.Unmarshal([]byte(line), &record))
		records = append(records, record)
	}
	return records
}

func (n *node) awaitEmpty(t require.TestingT) {
	require.Eventually(t, func() bool {
		entries, err := os.ReadDir(n.Dir)
		return err == nil && len(entries) == 0 && n.spool.Bytes() == 0
	}, time.Minute, time.Millisecond)
}

var ended = api.Record{Kind: api.KindState, State: &api.StateChange{State: api.StateEnded}}

func TestEveryRecordIsReadOnceAndInOrder(t *testing.T) {
	n := newNode(t, 0)
	n.run()
	rapid.Check(t, func(t *rapid.T) {
		lease, epoch, added := api.NewID(), uint64(1), 0
		log := n.spool.Log("t", lease, epoch)
		add := func(*rapid.T) {
			log.Add(api.Record{Kind: api.KindCommand, ID: strconv.Itoa(added)})
			added++
		}
		check := func(t *rapid.T) {
			records := n.read(t, lease)
			require.Len(t, records, added)
			for i, record := range records {
				require.Equal(t, strconv.Itoa(i), record.ID)
				if i > 0 && record.Epoch == records[i-1].Epoch {
					require.Equal(t, records[i-1].Seq+1, record.Seq)
				}
			}
		}
		add(t)
		for _, action := range rapid.SliceOfN(rapid.SampledFrom([]string{"add", "add", "move", "crash"}), 0, 8).Draw(t, "actions") {
			switch action {
			case "move":
				log.Close()
				epoch++
				log = n.spool.Log("t", lease, epoch)
			case "crash":
				n.stop()
				torn, err := os.OpenFile(filepath.Join(n.Dir, "t."+lease+"."+strconv.FormatUint(epoch, 10)+".jsonl"), os.O_APPEND|os.O_WRONLY, 0)
				require.NoError(t, err)
				torn.WriteString(`{"version":1,"se`)
				torn.Close()
				n.open(t)
				log = n.spool.Log("t", lease, epoch)
				n.run()
			}
			add(t)
			check(t)
		}
		log.Close()
		n.awaitEmpty(t)
		check(t)
	})
}

func TestRecordsPastTheLimitAreCounted(t *testing.T) {
	n, lease := newNode(t, 1000), api.NewID()
	log := n.spool.Log("t", lease, 1)
	log.Add(api.Record{Kind: api.KindStart})
	log.Add(api.Record{Kind: api.KindResult, Result: &api.ExecResult{Stdout: strings.Repeat("x", 1000)}})
	for range 20 {
		log.Add(api.Record{Kind: api.KindReset})
	}
	log.Add(ended)
	records, dropped := n.read(t, lease), 0
	for _, record := range records {
		dropped += record.Dropped
	}
	require.Equal(t, 1, records[1].Dropped)
	require.Equal(t, api.KindState, records[len(records)-1].Kind)
	require.Equal(t, 23, len(records)+dropped)
	require.Greater(t, dropped, 10)
	require.EqualValues(t, dropped, n.spool.Dropped())
}

func TestANodeKeepsWhatItCannotSend(t *testing.T) {
	for _, trouble := range []string{"the store fails", "the store is another cluster's"} {
		n, lease := newNode(t, 0), api.NewID()
		obstacle := filepath.Join(n.storeDir, "trajectories")
		if trouble != "the store fails" {
			obstacle = filepath.Join(t.TempDir(), "foreign")
			n.CheckStore = func(context.Context) error {
				if _, err := os.Stat(obstacle); err == nil {
					return errors.New(trouble)
				}
				return nil
			}
		}
		require.NoError(t, os.WriteFile(obstacle, nil, 0o600))
		failed := make(chan struct{})
		n.Logger = hclog.New(&hclog.LoggerOptions{Output: closeOnWrite(sync.OnceFunc(func() { close(failed) }))})
		n.open(t)
		n.run()
		log := n.spool.Log("t", lease, 1)
		log.Add(ended)
		log.Close()
		<-failed
		require.NoError(t, os.Remove(obstacle))
		n.awaitEmpty(t)
		require.Len(t, n.read(t, lease), 1, trouble)
		require.Zero(t, n.spool.Dropped())
	}
}

type closeOnWrite func()

func (f closeOnWrite) Write(p []byte) (int, error) { f(); return len(p), nil }

func TestAStayThatGoesOnIsSentToo(t *testing.T) {
	n, lease := newNode(t, 0), api.NewID()
	n.run()
	n.spool.Log("t", lease, 1).Add(api.Record{Kind: api.KindStart})
	require.Eventually(t, func() bool {
		return n.Archive.Copy(t.Context(), io.Discard, "t", lease, nil) == nil
	}, time.Minute, time.Millisecond)
}

func TestNotesFollowInTheirOrderAndExpireWithTheirDay(t *testing.T) {
	n, lease, ctx := newNode(t, 0), api.NewID(), t.Context()
	for _, id := range []string{"b", "z", "a", "z"} {
		require.NoError(t, n.Archive.Note(ctx, id, api.Record{Tenant: "t", Lease: lease, Kind: api.KindAnnotation, ID: id}))
	}
	ids := ""
	for _, record := range n.read(t, lease) {
		ids += record.ID
	}
	require.Equal(t, "baz", ids)
	for _, other := range [][2]string{{"u", lease}, {"t", api.NewID()}, {"t", "../../x"}} {
		require.ErrorIs(t, n.Archive.Copy(ctx, nil, other[0], other[1], nil), trajectory.ErrNotFound)
	}

	began := api.IDTime(lease)
	require.NoError(t, n.Archive.Expire(ctx, began))
	require.Len(t, n.read(t, lease), 3)
	require.NoError(t, n.Archive.Expire(ctx, began.Add(25*time.Hour)))
	require.ErrorIs(t, n.Archive.Copy(ctx, nil, "t", lease, nil), trajectory.ErrNotFound)
}

func TestOnlyAnnotationsCountTowardsTheirLimit(t *testing.T) {
	n, ctx := newNode(t, 0), t.Context()
	record := api.Record{Tenant: "t", Lease: api.NewID(), Kind: api.KindAnnotation}
	unknown := func() error { return io.EOF }
	require.ErrorIs(t, n.Archive.Annotate(ctx, "x", api.Record{Tenant: "t", Lease: "../x"}, unknown), io.EOF)
	require.ErrorIs(t, n.Archive.Annotate(ctx, "first", record, unknown), io.EOF)
	require.NoError(t, n.Archive.Annotate(ctx, "first", record, func() error { return nil }))
	require.NoError(t, n.Archive.Note(ctx, api.NewID(), api.Record{Tenant: "t", Lease: record.Lease, Kind: api.KindChildren}))
	first, err := filepath.Glob(filepath.Join(n.storeDir, "trajectories/t/*/*/*first.jsonl"))
	require.NoError(t, err)
	for i := range api.MaxAnnotations - 2 {
		require.NoError(t, os.Link(first[0], strings.TrimSuffix(first[0], "first.jsonl")+strconv.Itoa(i)+".jsonl"))
	}
	require.NoError(t, n.Archive.Annotate(ctx, "last", record, unknown))
	require.Equal(t, api.CodeConflict, api.CodeOf(n.Archive.Annotate(ctx, "more", record, unknown)))
	require.NoError(t, n.Archive.Annotate(ctx, "first", record, unknown), "a repeat takes no room")
	require.Len(t, n.read(t, record.Lease), api.MaxAnnotations+1)
}
