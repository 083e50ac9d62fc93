package soak

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	vault "github.com/hashicorp/vault/api"

	"github.com/paddock-rl/paddock/api"
)

const (
	// pool names the job too.
	pool         = api.DefaultPool
	secretPath   = "secret/data/default/" + pool + "/api"
	upstreamName = "api.test"

	// The pool of microVMs is small and on one node, since each node would have to boot one in emulation.
	microVMPool  = "vm"
	microVMSlots = 2
)

// directClient goes through no proxy, and keeps no connection to a server that may be killed.
var directClient = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

// upstream is an HTTPS server that answers only to the secret.
type upstream struct {
	// addr is what sandboxes call it.
	addr           string
	secret, caFile string
	server         *http.Server
	served         atomic.Int64
}

func startUpstream(host, caFile string) (*upstream, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	self := &x509.Certificate{DNSNames: []string{upstreamName}, NotAfter: time.Now().AddDate(1, 0, 0)}
	self.Subject.CommonName = upstreamName
	cert, err := x509.CreateCertificate(rand.Reader, self, self, key.Public(), key)
	if err == nil {
		err = os.WriteFile(caFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600)
	}
	if err != nil {
		return nil, err
	}
	listener, err := tls.Listen("tcp", host+":0", &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: key}}})
	if err != nil {
		return nil, err
	}
	u := &upstream{addr: fmt.Sprintf("%s:%d", upstreamName, listener.Addr().(*net.TCPAddr).Port), secret: rand.Text(), caFile: caFile}
	u.server = &http.Server{Handler: u, ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = u.server.Serve(listener) }() // until it is closed
	return u, nil
}

func (u *upstream) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Authorization") != "Bearer "+u.secret {
		http.Error(w, "wrong token", http.StatusUnauthorized)
		return
	}
	u.served.Add(1)
}

// startPool runs a group of slots on each node, so that they return to a node that was drained.
func (r *run) startPool(ctx context.Context) error {
	if r.cluster.NoMicroVMs != nil {
		return r.cluster.NoMicroVMs
	}
	secrets, err := vault.NewClient(&vault.Config{Address: r.cluster.VaultAddr, HttpClient: directClient})
	if err != nil {
		return err
	}
	secrets.SetToken(r.cluster.VaultToken)
	if _, err := secrets.Logical().WriteWithContext(ctx, secretPath, object{"data": object{"token": r.upstream.secret}}); err != nil {
		return fmt.Errorf("write the secret: %w", err)
	}
	job := &nomad.Job{ID: new(pool), Type: new(nomad.JobTypeService)}
	for _, n := range r.cluster.Nodes {
		job.AddTaskGroup(r.slotsOn(n.Name))
	}
	job.AddTaskGroup(microVMsOn(r.cluster.Nodes[nodes-1].Name))
	if _, _, err := r.nomad.Jobs().Register(job, writing(ctx)); err != nil {
		return fmt.Errorf("run the pool's job: %w", err)
	}
	return await(ctx, r.checkIdle)
}

type object = map[string]any

// slotsPerNode has room for the episodes, the spinners and the canaries, and a quarter more for forks.
func (c Config) slotsPerNode() int { return (c.Parallel+c.targetLoad()+nodes)*5/4/nodes + 1 }

func (r *run) slotsOn(node string) *nomad.TaskGroup {
	return slotGroup(node, node, r.slotsPerNode(), 1024, object{
		"pool": pool, "template": "base", "vcpus": 2,
		"egress": []object{{
			"allow": []string{r.upstream.addr}, "resolve": []string{upstreamName + "=" + r.cluster.Host}, "ca_file": r.upstream.caFile,
		}},
		"secret": []object{{"env": "API_TOKEN", "path": secretPath, "field": "token", "hosts": []string{upstreamName}}},
	})
}

func microVMsOn(node string) *nomad.TaskGroup {
	return slotGroup(microVMPool, node, microVMSlots, 256, object{"pool": microVMPool, "runtime": "qemu", "template": "base", "vcpus": 1})
}

func slotGroup(name, node string, slots, memoryMB int, config object) *nomad.TaskGroup {
	return &nomad.TaskGroup{
		Name:        new(name),
		Count:       new(slots),
		Constraints: []*nomad.Constraint{nomad.NewConstraint("${node.unique.name}", "=", node)},
		Update:      &nomad.UpdateStrategy{MaxParallel: new(0)},
		Migrate:     &nomad.MigrateStrategy{MaxParallel: new(slots), MinHealthyTime: new(time.Second)},
		Disconnect:  &nomad.DisconnectStrategy{LostAfter: new(time.Hour), Replace: new(false)},
		Tasks: []*nomad.Task{{
			Name:        slotTask,
			Driver:      "paddock",
			KillTimeout: new(5 * time.Minute),
			Vault:       &nomad.Vault{ChangeMode: new("noop"), Env: new(false), DisableFile: new(true)},
			Resources:   &nomad.Resources{CPU: new(100), MemoryMB: new(256), MemoryMaxMB: new(memoryMB)},
			Config:      config,
		}},
	}
}

func writing(ctx context.Context) *nomad.WriteOptions {
	return new(nomad.WriteOptions).WithContext(ctx)
}

func reading(ctx context.Context) *nomad.QueryOptions {
	return new(nomad.QueryOptions).WithContext(ctx)
}

// checkPool passes if both pools have all their slots and are as wanted, for each allocator in turn.
func (r *run) checkPool(ctx context.Context, wanted func(api.Pool) bool) error {
	slots := map[string]int{pool: nodes * r.slotsPerNode(), microVMPool: microVMSlots}
	for range r.allocators {
		pools, err := r.client.Pools(ctx)
		if err != nil {
			return err
		}
		if len(pools) != len(slots) {
			return fmt.Errorf("there are %d pools", len(pools))
		}
		for _, p := range pools {
			if p.Slots != slots[p.Name] || !wanted(p) {
				return fmt.Errorf("the pool %s has %d of its %d slots, %d warm and %d leased", p.Name, p.Slots, slots[p.Name], p.Warm, p.Leased)
			}
		}
	}
	return nil
}

func (r *run) checkWhole(ctx context.Context) error {
	return r.checkPool(ctx, func(api.Pool) bool { return true })
}

func (r *run) checkIdle(ctx context.Context) error {
	return r.checkPool(ctx, func(p api.Pool) bool { return p.Warm == p.Slots && p.Leased == 0 })
}
