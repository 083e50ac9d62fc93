package main

import (
	"cmp"
	"fmt"
	"net/url"
	"os"

	nomad "github.com/hashicorp/nomad/api"
)

// openNomad returns nil if neither the flag nor NOMAD_ADDR gives an address. The token and the TLS
// files come from the usual NOMAD_* variables.
func openNomad(addr string) (*nomad.Client, error) {
	if addr = cmp.Or(addr, os.Getenv("NOMAD_ADDR")); addr == "" {
		return nil, nil
	}
	if u, err := url.Parse(addr); err != nil || u.Scheme != "unix" && (u.Scheme != "http" && u.Scheme != "https" || u.Host == "") {
		return nil, fmt.Errorf("--nomad must be a URL such as http://127.0.0.1:4646, not %q", addr)
	}
	config := nomad.DefaultConfig()
	config.Address = addr
	client, err := nomad.NewClient(config)
	if err != nil {
		return nil, fmt.Errorf("--nomad: %w", err)
	}
	return client, nil
}
