// Package e2e tests Paddock as its users meet it: the built programs, on real Nomad, Consul, Vault
// and gVisor. It has tests alone.
package e2e
