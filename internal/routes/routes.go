// Package routes is the table of the HTTP API's routes. The allocator, the node, the Go client and replay all
// read it, so that they cannot disagree on what a route takes, who serves it or whether it may be repeated.
//
// The table is generated from api/openapi.yaml, where the x-paddock of each operation has what OpenAPI
// itself cannot say. After a change there, run go generate ./internal/routes.
package routes

import (
	"net/http"
	"net/url"
	"strings"
)

//go:generate go run ./generate ../../api/openapi.yaml table.go

// LeasePath begins the path of every route of one lease.
const LeasePath = "/v1/leases/{id}"

// AnyMethod is the Method of CallPort, the route to servers in a sandbox. The rest of its path, its query,
// its headers and its body are that server's business, so they pass unchecked.
const AnyMethod = "*"

// Route is one method on one path.
type Route struct {
	Method, Path string
	// Query lists the parameters that the route takes, and Lists those that it takes more than once.
	Query, Lists []string
	Body         Body
	// Status is that of a success.
	Status int
	// Scope is the api.Scope that the token must have. It is empty for a public route, which needs no token.
	Scope string
	// Forwarded says that the lease's node serves the route, and that an allocator passes it on.
	Forwarded bool
	// Once forbids the repeat of a request that may have arrived. A client may repeat any other
	// request, a POST under the same Idempotency-Key.
	Once   bool
	Record Record
}

// Body says what a request's body holds. It is empty if there is none.
type Body string

// The kinds of body. Bytes are streamed, and may be far larger than JSON.
const (
	JSON  Body = "json"
	Bytes Body = "bytes"
)

// Record says how a node writes a route's requests to the lease's trajectory. It is empty for a route that changes
// nothing, and for one whose effect has its own kind of record, as a command, a reset or a snapshot has.
type Record string

// The first three are values of api.RecordKind, and replay sends such a request again.
const (
	// RecordCall keeps the request, and RecordWrite does so for an upload.
	RecordCall  Record = "call"
	RecordWrite Record = "write"
	// RecordRead keeps what was downloaded, which replay compares.
	RecordRead Record = "read"
	// RecordOpaque notes only that the route was called, so replay must stop there.
	RecordOpaque Record = "opaque"
)

// String returns the route as a pattern of http.ServeMux, which is also its name in metrics.
func (r *Route) String() string { return r.Method + " " + r.Path }

// Idempotent says whether a server may run a request again on its own, without the caller's key.
func (r *Route) Idempotent() bool { return !r.Once && r.Method != http.MethodPost }

// Expand returns the route's path, escaped, with args in the place of its parameters.
func (r *Route) Expand(args []string) string {
	segments := strings.Split(r.Path, "/")
	for i, segment := range segments {
		if isParameter(segment) {
			segments[i] = url.PathEscape(args[0])
			args = args[1:]
		}
	}
	return strings.Join(segments, "/")
}

// MatchLease returns the route of a call as a trajectory has it: target follows LeasePath, and may have a query.
// The args are the values of the path's parameters after the lease's id. The route is nil if none matches.
func MatchLease(method, target string) (route *Route, args []string) {
	rest, _, _ := strings.Cut(target, "?")
	path := LeasePath + rest
	if _, _, _, ok := SplitPort(path); ok {
		return CallPort, nil
	}
	for _, route := range All {
		if args, ok := route.match(path); ok && route.Method == method && strings.HasPrefix(rest, "/") {
			return route, args[1:]
		}
	}
	return nil, nil
}

func (r *Route) match(path string) (args []string, ok bool) {
	want, got := strings.Split(r.Path, "/"), strings.Split(path, "/")
	if len(want) != len(got) {
		return nil, false
	}
	for i, segment := range want {
		arg, err := url.PathUnescape(got[i])
		switch {
		case err == nil && isParameter(segment):
			args = append(args, arg)
		case segment != got[i]:
			return nil, false
		}
	}
	return args, true
}

func isParameter(segment string) bool { return strings.HasPrefix(segment, "{") }

// SplitPort splits the escaped path /v1/leases/ID/ports/PORT/REST of CallPort. That is not left to a ServeMux,
// which would tidy REST.
func SplitPort(path string) (id, port, rest string, ok bool) {
	parts := strings.SplitN(path, "/", 7)
	if len(parts) < 6 || parts[1] != "v1" || parts[2] != "leases" || parts[4] != "ports" {
		return "", "", "", false
	}
	return parts[3], parts[5], "/" + strings.Join(parts[6:], ""), true
}
