// Code generated from api/openapi.yaml by ./generate. DO NOT EDIT.

package routes

// The routes, named for their operations.
var (
	Health          = &Route{Method: "GET", Path: "/healthz", Status: 200}
	Metrics         = &Route{Method: "GET", Path: "/metrics", Status: 200}
	GetActivity     = &Route{Method: "GET", Path: "/v1/activity", Status: 200, Scope: "read"}
	GetLayer        = &Route{Method: "GET", Path: "/v1/layers/{digest}", Status: 200, Scope: "templates"}
	PutLayer        = &Route{Method: "PUT", Path: "/v1/layers/{digest}", Body: Bytes, Status: 200, Scope: "templates"}
	CreateGroup     = &Route{Method: "POST", Path: "/v1/lease-groups", Body: JSON, Status: 201, Scope: "leases"}
	ReleaseLeases   = &Route{Method: "DELETE", Path: "/v1/leases", Lists: []string{"label"}, Status: 204, Scope: "leases"}
	ListLeases      = &Route{Method: "GET", Path: "/v1/leases", Lists: []string{"label", "state"}, Query: []string{"order", "limit", "next"}, Status: 200, Scope: "read"}
	CreateLease     = &Route{Method: "POST", Path: "/v1/leases", Body: JSON, Status: 201, Scope: "leases"}
	ReleaseLease    = &Route{Method: "DELETE", Path: "/v1/leases/{id}", Status: 204, Forwarded: true, Scope: "leases"}
	GetLease        = &Route{Method: "GET", Path: "/v1/leases/{id}", Status: 200, Forwarded: true, Scope: "read"}
	GetAccount      = &Route{Method: "GET", Path: "/v1/leases/{id}/account", Query: []string{"user"}, Status: 200, Forwarded: true, Scope: "leases"}
	AnnotateLease   = &Route{Method: "POST", Path: "/v1/leases/{id}/annotations", Body: JSON, Status: 204, Scope: "leases"}
	ReadArchive     = &Route{Method: "GET", Path: "/v1/leases/{id}/archive", Query: []string{"path"}, Status: 200, Forwarded: true, Scope: "leases"}
	WriteArchive    = &Route{Method: "PUT", Path: "/v1/leases/{id}/archive", Query: []string{"path", "user"}, Body: Bytes, Status: 204, Forwarded: true, Record: "write", Scope: "leases"}
	SetAttributes   = &Route{Method: "PUT", Path: "/v1/leases/{id}/attributes", Body: JSON, Status: 200, Forwarded: true, Record: "call", Scope: "leases"}
	ListConnections = &Route{Method: "GET", Path: "/v1/leases/{id}/connections", Status: 200, Forwarded: true, Scope: "leases"}
	ReadDiff        = &Route{Method: "GET", Path: "/v1/leases/{id}/diff", Status: 200, Forwarded: true, Scope: "leases"}
	ListDirectory   = &Route{Method: "GET", Path: "/v1/leases/{id}/directory", Query: []string{"path", "depth"}, Status: 200, Forwarded: true, Scope: "leases"}
	MakeDirectory   = &Route{Method: "PUT", Path: "/v1/leases/{id}/directory", Query: []string{"path", "user"}, Status: 200, Forwarded: true, Record: "call", Scope: "leases"}
	ResetEgress     = &Route{Method: "DELETE", Path: "/v1/leases/{id}/egress", Status: 200, Forwarded: true, Scope: "leases"}
	SetEgress       = &Route{Method: "PUT", Path: "/v1/leases/{id}/egress", Body: JSON, Status: 200, Forwarded: true, Scope: "leases"}
	Exec            = &Route{Method: "POST", Path: "/v1/leases/{id}/exec", Body: JSON, Status: 200, Forwarded: true, Scope: "leases"}
	GetExec         = &Route{Method: "GET", Path: "/v1/leases/{id}/execs/{exec}", Status: 200, Forwarded: true, Scope: "leases"}
	RemoveFile      = &Route{Method: "DELETE", Path: "/v1/leases/{id}/files", Query: []string{"path"}, Status: 204, Forwarded: true, Record: "call", Scope: "leases"}
	ReadFile        = &Route{Method: "GET", Path: "/v1/leases/{id}/files", Query: []string{"path"}, Status: 200, Forwarded: true, Record: "read", Scope: "leases"}
	WriteFile       = &Route{Method: "PUT", Path: "/v1/leases/{id}/files", Query: []string{"path", "mode", "user"}, Body: Bytes, Status: 204, Forwarded: true, Record: "write", Scope: "leases"}
	ForkLease       = &Route{Method: "POST", Path: "/v1/leases/{id}/fork", Body: JSON, Status: 201, Scope: "leases"}
	GradeLease      = &Route{Method: "POST", Path: "/v1/leases/{id}/grade", Body: JSON, Status: 200, Forwarded: true, Scope: "leases"}
	MoveFile        = &Route{Method: "POST", Path: "/v1/leases/{id}/move", Body: JSON, Status: 200, Forwarded: true, Once: true, Record: "call", Scope: "leases"}
	PauseLease      = &Route{Method: "POST", Path: "/v1/leases/{id}/pause", Body: JSON, Status: 200, Forwarded: true, Scope: "leases"}
	CallPort        = &Route{Method: "*", Path: "/v1/leases/{id}/ports/{port}/{path}", Forwarded: true, Once: true, Record: "opaque", Scope: "leases"}
	KillProcesses   = &Route{Method: "DELETE", Path: "/v1/leases/{id}/processes", Status: 204, Forwarded: true, Record: "call", Scope: "leases"}
	ListProcesses   = &Route{Method: "GET", Path: "/v1/leases/{id}/processes", Status: 200, Forwarded: true, Scope: "leases"}
	StartProcess    = &Route{Method: "POST", Path: "/v1/leases/{id}/processes", Body: JSON, Status: 201, Forwarded: true, Scope: "leases"}
	KillProcess     = &Route{Method: "DELETE", Path: "/v1/leases/{id}/processes/{process}", Status: 204, Forwarded: true, Record: "call", Scope: "leases"}
	GetProcess      = &Route{Method: "GET", Path: "/v1/leases/{id}/processes/{process}", Status: 200, Forwarded: true, Scope: "leases"}
	FollowOutput    = &Route{Method: "GET", Path: "/v1/leases/{id}/processes/{process}/output", Query: []string{"stdout", "stderr"}, Status: 200, Forwarded: true, Scope: "leases"}
	ResizeTerminal  = &Route{Method: "POST", Path: "/v1/leases/{id}/processes/{process}/resize", Body: JSON, Status: 204, Forwarded: true, Record: "call", Scope: "leases"}
	SignalProcess   = &Route{Method: "POST", Path: "/v1/leases/{id}/processes/{process}/signal", Body: JSON, Status: 204, Forwarded: true, Once: true, Record: "call", Scope: "leases"}
	WriteStdin      = &Route{Method: "POST", Path: "/v1/leases/{id}/processes/{process}/stdin", Query: []string{"close"}, Body: Bytes, Status: 204, Forwarded: true, Once: true, Record: "call", Scope: "leases"}
	RenewLease      = &Route{Method: "POST", Path: "/v1/leases/{id}/renew", Body: JSON, Status: 200, Forwarded: true, Scope: "leases"}
	ResetLease      = &Route{Method: "POST", Path: "/v1/leases/{id}/reset", Body: JSON, Status: 200, Forwarded: true, Scope: "leases"}
	ResumeLease     = &Route{Method: "POST", Path: "/v1/leases/{id}/resume", Body: JSON, Status: 200, Scope: "leases"}
	EndSession      = &Route{Method: "DELETE", Path: "/v1/leases/{id}/sessions/{session}", Status: 204, Forwarded: true, Record: "call", Scope: "leases"}
	CreateSnapshot  = &Route{Method: "POST", Path: "/v1/leases/{id}/snapshots", Body: JSON, Status: 201, Forwarded: true, Scope: "leases"}
	StatFile        = &Route{Method: "GET", Path: "/v1/leases/{id}/stat", Query: []string{"path"}, Status: 200, Forwarded: true, Scope: "leases"}
	GetTrajectory   = &Route{Method: "GET", Path: "/v1/leases/{id}/trajectory", Status: 200, Scope: "read"}
	OpenTunnel      = &Route{Method: "POST", Path: "/v1/leases/{id}/tunnels/{port}", Status: 101, Forwarded: true, Record: "opaque", Scope: "leases"}
	GetUsage        = &Route{Method: "GET", Path: "/v1/leases/{id}/usage", Status: 200, Forwarded: true, Scope: "read"}
	StartWatch      = &Route{Method: "POST", Path: "/v1/leases/{id}/watches", Body: JSON, Status: 201, Forwarded: true, Scope: "leases"}
	EndWatch        = &Route{Method: "DELETE", Path: "/v1/leases/{id}/watches/{watch}", Status: 204, Forwarded: true, Scope: "leases"}
	ReadWatchEvents = &Route{Method: "GET", Path: "/v1/leases/{id}/watches/{watch}/events", Query: []string{"from", "wait_seconds"}, Status: 200, Forwarded: true, Scope: "leases"}
	ListNodes       = &Route{Method: "GET", Path: "/v1/nodes", Status: 200, Scope: "read"}
	OpenAPI         = &Route{Method: "GET", Path: "/v1/openapi.yaml", Status: 200}
	ListPools       = &Route{Method: "GET", Path: "/v1/pools", Status: 200, Scope: "read"}
	Prefetch        = &Route{Method: "POST", Path: "/v1/prefetch", Body: JSON, Status: 202, Scope: "leases"}
	ListSnapshots   = &Route{Method: "GET", Path: "/v1/snapshots", Query: []string{"lease", "limit", "next"}, Status: 200, Scope: "read"}
	DeleteSnapshot  = &Route{Method: "DELETE", Path: "/v1/snapshots/{snapshot}", Status: 204, Scope: "leases"}
	GetSnapshot     = &Route{Method: "GET", Path: "/v1/snapshots/{snapshot}", Status: 200, Scope: "read"}
	CollectStore    = &Route{Method: "POST", Path: "/v1/store/collect", Status: 200, Scope: "admin"}
	ListTemplates   = &Route{Method: "GET", Path: "/v1/templates", Query: []string{"prefix", "limit", "next"}, Status: 200, Scope: "read"}
	BuildTemplate   = &Route{Method: "POST", Path: "/v1/templates", Body: JSON, Status: 200, Scope: "templates"}
	DeleteTemplate  = &Route{Method: "DELETE", Path: "/v1/templates/{name}", Status: 204, Scope: "templates"}
	GetTemplate     = &Route{Method: "GET", Path: "/v1/templates/{name}", Status: 200, Scope: "read"}
	GetOwnTenant    = &Route{Method: "GET", Path: "/v1/tenant", Status: 200, Scope: "read"}
	ListTenants     = &Route{Method: "GET", Path: "/v1/tenants", Status: 200, Scope: "admin"}
	DeleteTenant    = &Route{Method: "DELETE", Path: "/v1/tenants/{tenant}", Status: 204, Scope: "admin"}
	GetTenant       = &Route{Method: "GET", Path: "/v1/tenants/{tenant}", Status: 200, Scope: "admin"}
	PutTenant       = &Route{Method: "PUT", Path: "/v1/tenants/{tenant}", Body: JSON, Status: 200, Scope: "admin"}
	ShareTemplate   = &Route{Method: "POST", Path: "/v1/tenants/{tenant}/templates", Body: JSON, Status: 200, Scope: "admin"}
	ListTokens      = &Route{Method: "GET", Path: "/v1/tokens", Query: []string{"tenant"}, Status: 200, Scope: "admin"}
	CreateToken     = &Route{Method: "POST", Path: "/v1/tokens", Body: JSON, Status: 201, Once: true, Scope: "admin"}
	RevokeToken     = &Route{Method: "DELETE", Path: "/v1/tokens/{token}", Status: 204, Scope: "admin"}
	SumUsage        = &Route{Method: "GET", Path: "/v1/usage", Lists: []string{"by", "label"}, Query: []string{"since", "until", "tenant", "pool", "lease"}, Status: 200, Scope: "read"}
	ListVolumes     = &Route{Method: "GET", Path: "/v1/volumes", Status: 200, Scope: "read"}
	CreateVolume    = &Route{Method: "POST", Path: "/v1/volumes", Body: JSON, Status: 201, Scope: "leases"}
	DeleteVolume    = &Route{Method: "DELETE", Path: "/v1/volumes/{volume}", Status: 204, Scope: "leases"}
	GetVolume       = &Route{Method: "GET", Path: "/v1/volumes/{volume}", Status: 200, Scope: "read"}
)

// All lists the routes by path.
var All = []*Route{
	Health,
	Metrics,
	GetActivity,
	GetLayer,
	PutLayer,
	CreateGroup,
	ReleaseLeases,
	ListLeases,
	CreateLease,
	ReleaseLease,
	GetLease,
	GetAccount,
	AnnotateLease,
	ReadArchive,
	WriteArchive,
	SetAttributes,
	ListConnections,
	ReadDiff,
	ListDirectory,
	MakeDirectory,
	ResetEgress,
	SetEgress,
	Exec,
	GetExec,
	RemoveFile,
	ReadFile,
	WriteFile,
	ForkLease,
	GradeLease,
	MoveFile,
	PauseLease,
	CallPort,
	KillProcesses,
	ListProcesses,
	StartProcess,
	KillProcess,
	GetProcess,
	FollowOutput,
	ResizeTerminal,
	SignalProcess,
	WriteStdin,
	RenewLease,
	ResetLease,
	ResumeLease,
	EndSession,
	CreateSnapshot,
	StatFile,
	GetTrajectory,
	OpenTunnel,
	GetUsage,
	StartWatch,
	EndWatch,
	ReadWatchEvents,
	ListNodes,
	OpenAPI,
	ListPools,
	Prefetch,
	ListSnapshots,
	DeleteSnapshot,
	GetSnapshot,
	CollectStore,
	ListTemplates,
	BuildTemplate,
	DeleteTemplate,
	GetTemplate,
	GetOwnTenant,
	ListTenants,
	DeleteTenant,
	GetTenant,
	PutTenant,
	ShareTemplate,
	ListTokens,
	CreateToken,
	RevokeToken,
	SumUsage,
	ListVolumes,
	CreateVolume,
	DeleteVolume,
	GetVolume,
}
