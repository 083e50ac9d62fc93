package source

import "net/http"

// SetTransport replaces the network.
func (r *Registries) SetTransport(t http.RoundTripper) { r.transport = t }
