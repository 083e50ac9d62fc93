package httpio

import "net/http"

// Inert marks a reply that has a sandbox's bytes. A browser then runs no script in it, and gives it an origin of its
// own and not the allocator's, where the dashboard keeps a token. A policy that the sandbox sent can only add to this.
func Inert(header http.Header) {
	header.Add("Content-Security-Policy", "sandbox")
	header.Set("X-Content-Type-Options", "nosniff")
}
