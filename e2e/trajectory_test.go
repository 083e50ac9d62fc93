package e2e_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func (c *cluster) trajectory(t *testing.T, lease string) (records []api.Record, kinds string) {
	t.Helper()
	records, err := c.API.Trajectory(t.Context(), lease)
	require.NoError(t, err)
	for _, record := range records {
		kinds += " " + string(record.Kind)
	}
	return records, strings.TrimSpace(kinds)
}

func TestTrajectory(t *testing.T) {
	c, ctx := shared(t), t.Context()
	s := c.lease(t, api.LeaseRequest{Labels: map[string]string{"test": t.Name()}})
	write := func(content []byte) {
		require.NoError(t, c.API.WriteFile(ctx, s.ID, "/f", bytes.NewReader(content), api.WriteOptions{}))
	}
	write(make([]byte, api.MaxRecordedBytes+1))
	write([]byte("\xff\x00"))
	write([]byte("text\n"))
	once := script("cat /f")
	once.ID = "once"
	result := s.exec(t, once)
	s.exec(t, once)
	require.Equal(t, "text\n", s.read(t, "/f"))

	records, kinds := c.trajectory(t, s.ID)
	require.Equal(t, "start write write write command result read", kinds, "a live lease's records are read from its node")
	require.Equal(t, s.TemplateDigest, records[0].Start.TemplateDigest)
	require.Equal(t, s.Labels, records[0].Start.Request.Labels)
	require.Equal(t, &api.Call{Method: "PUT", Route: "/files?path=%2Ff", Path: "/f", Bytes: api.MaxRecordedBytes + 1, Omitted: true, BeganAt: records[1].Call.BeganAt}, records[1].Call)
	require.Equal(t, []any{"/wA=", api.EncodingBase64}, []any{records[2].Call.Content, records[2].Call.Encoding})
	require.Equal(t, &once, records[4].Command)
	require.Equal(t, &result, records[5].Result)
	require.Equal(t, records[3].Call.SHA256, records[6].Call.SHA256)

	s.exec(t, script("getent hosts forbidden.test"))
	children, err := c.API.Fork(ctx, s.ID, api.ForkRequest{Count: 1})
	require.NoError(t, err)
	child := children.Leases[0].ID
	require.NoError(t, c.API.Release(ctx, child))
	s.pause(t)
	s.resume(t)
	s.reset(t)
	require.NoError(t, c.API.Release(ctx, s.ID))
	require.NoError(t, c.API.Annotate(ctx, s.ID, api.Annotation{Reward: new(0.5)}))

	const whole = "start write write write command result read command connection result fork state start reset state children annotation"
	eventually(t, func(collect *assert.CollectT) {
		records, kinds = c.trajectory(t, s.ID)
		assert.Equal(collect, whole, strings.Replace(kinds, "annotation children", "children annotation", 1))
	})
	require.Equal(t, "refused", records[8].Connection.Verdict)
	require.Equal(t, api.ReasonReleased, records[14].State.Reason)
	ofChild, _ := c.trajectory(t, child)
	require.Equal(t, []string{s.ID, records[10].Snapshot}, []string{ofChild[0].Start.Parent, ofChild[0].Start.Snapshot})

	eventually(t, func(t *assert.CollectT) {
		files, _ := filepath.Glob(filepath.Join(c.Dir, "store/trajectories/default/*/*", s.ID+"-*.jsonl"))
		var stored []api.Record
		for _, name := range files {
			text, _ := os.ReadFile(name)
			part, err := api.ReadTrajectory(bytes.NewReader(text))
			require.NoError(t, err)
			stored = append(stored, part...)
		}
		assert.ElementsMatch(t, records, stored)
	})

	_, err = c.API.Trajectory(ctx, api.NewID())
	refusal(t, err, api.CodeNotFound)
	refusal(t, c.API.Annotate(ctx, api.NewID(), api.Annotation{Reward: new(1.0)}), api.CodeNotFound)
}
