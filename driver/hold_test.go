package driver_test

import (
	"crypto/tls"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// hold does what an allocator does up to its commit, and returns what that would write.
func (r *rig) hold(t *testing.T) (ledger.Grant, nodeapi.Route) {
	t.Helper()
	route := nodeapi.Route{ID: api.NewID(), Tenant: api.DefaultTenant, Epoch: 1}
	request := api.LeaseRequest{Pool: api.DefaultPool, Template: "base"}
	held, err := r.direct.Hold(t.Context(), nodeapi.HoldRequest{
		Grant: route.ID, Leases: []nodeapi.Route{route}, Request: request, TemplateDigest: r.digest, CreatedAt: time.Now(),
	})
	for err == nil && !held.Ready {
		held, err = r.direct.Ready(t.Context(), route.ID)
	}
	require.NoError(t, err)
	nodes, _, err := r.ledger.Nodes.List(t.Context(), 0)
	require.NoError(t, err)
	return ledger.Grant{ID: route.ID, Tenant: route.Tenant, Leases: []ledger.Lease{{
		Tenant: route.Tenant, Epoch: 1, NodeID: nodes[0].ID, Request: request, Lease: api.Lease{ID: route.ID, State: api.StateRunning},
	}}}, route
}

func TestHoldsAreSettledByConsul(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.addSlots(t, 2)
	read := func(routes ...nodeapi.Route) []api.Lease {
		leases, err := r.direct.Read(ctx, routes)
		require.NoError(t, err)
		return leases
	}

	// One allocator dies after its commit, another before, and then the driver restarts too.
	committed, kept := r.hold(t)
	require.NoError(t, r.ledger.Grants.Commit(ctx, committed))
	abandoned, dropped := r.hold(t)
	require.Empty(t, read(kept, dropped), "no call reaches a lease before it is confirmed")
	_, err := r.direct.Hold(ctx, nodeapi.HoldRequest{Grant: "x", Leases: []nodeapi.Route{{ID: "x"}}, Request: api.LeaseRequest{Pool: api.DefaultPool}})
	require.Equal(t, api.CodeNoCapacity, api.CodeOf(err))
	r.restart(t)

	r.awaitLeased(t, 2, 1)
	require.Eventually(t, func() bool { return len(read(kept, dropped)) == 1 }, time.Minute, 20*time.Millisecond)
	require.Equal(t, api.StateRunning, read(kept)[0].State)
	require.ErrorIs(t, r.ledger.Grants.Commit(ctx, abandoned), ledger.ErrRefused, "a late commit must not make a lease with no slot")

	otherTenant, otherEpoch := kept, kept
	otherTenant.Tenant, otherEpoch.Epoch = "other", 2
	require.Empty(t, read(otherTenant, otherEpoch))
}

func TestOnlyAllocatorsReachANode(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	require.NoError(t, r.direct.Health(t.Context()))
	own, err := tls.LoadX509KeyPair(r.config.TLS.CertFile, r.config.TLS.KeyFile)
	require.NoError(t, err)
	for name, certificates := range map[string][]tls.Certificate{"no certificate": nil, "a node's certificate": {own}} {
		stranger := nodeapi.NewClient(r.config.Listen, &tls.Config{Certificates: certificates, InsecureSkipVerify: true})
		require.Error(t, stranger.Health(t.Context()), name)
	}
	_, err = r.direct.Hold(t.Context(), nodeapi.HoldRequest{Leases: []nodeapi.Route{{ID: "../" + strings.Repeat("x", 8)}}})
	require.Equal(t, api.CodeInvalid, api.CodeOf(err))
	require.Equal(t, api.CodeUnsatisfiable, api.CodeOf(r.direct.RemoveVolume(t.Context(), "../..")))
}

func TestASlotServesOnlyItsNamespacesTenant(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.addSlots(t, 1)
	request := nodeapi.HoldRequest{
		Grant: api.NewID(), Leases: []nodeapi.Route{{ID: api.NewID(), Tenant: "other", Epoch: 1}},
		Request: api.LeaseRequest{Pool: api.DefaultPool}, TemplateDigest: r.digest,
	}
	_, err := r.direct.Hold(t.Context(), request)
	require.Equal(t, api.CodeForbidden, api.CodeOf(err))
	request.Build = true
	_, err = r.direct.Hold(t.Context(), request)
	require.NoError(t, err)
}

func TestStaleHoldNeverDisplacesALease(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.addSlots(t, 3)
	lease, err := r.api.CreateLease(ctx, api.LeaseRequest{})
	require.NoError(t, err)
	cycle := func() {
		_, err := r.api.Pause(ctx, lease.ID, api.PauseRequest{})
		require.NoError(t, err)
		_, err = r.api.Resume(ctx, lease.ID, api.ResumeRequest{})
		require.NoError(t, err)
	}
	cycle()
	for epoch := range uint64(2) {
		_, err := r.direct.Hold(ctx, nodeapi.HoldRequest{
			Grant: api.NewID(), Group: true, Leases: []nodeapi.Route{{ID: lease.ID, Tenant: api.DefaultTenant, Epoch: epoch + 1}},
			Request: api.LeaseRequest{Pool: api.DefaultPool}, TemplateDigest: r.digest,
		})
		require.Equal(t, api.CodeNoCapacity, api.CodeOf(err))
	}
	cycle()
	r.awaitLeased(t, 3, 1)
}
