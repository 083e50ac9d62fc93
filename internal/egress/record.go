package egress

import (
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// Codes that a Gate gives to Hooks.Disturbed.
const (
	// DisturbedSecretUnavailable: Vault gave no value, or the node could not end TLS.
	DisturbedSecretUnavailable = "secret_unavailable"
	// DisturbedProxyUnavailable: the operator's proxy was down, or refused the node's password.
	DisturbedProxyUnavailable = "proxy_unavailable"
)

// Verdict is what became of a connection or a lookup.
type Verdict string

// The verdicts.
const (
	// VerdictAllowed: the connection was made. It may have a Reason if it ended badly.
	VerdictAllowed Verdict = "allowed"
	// VerdictRefused: the list, the address guard or a limit forbade it, or one of its requests.
	VerdictRefused Verdict = "refused"
	// VerdictFailed: it was allowed, but the upstream or a secret could not be had.
	VerdictFailed Verdict = "failed"
	// VerdictCut: the list was narrowed while it was open.
	VerdictCut Verdict = "cut"
)

// Record describes a connection that has ended, or a lookup that was refused.
type Record struct {
	Host string `json:"host"`
	// Port is 0 for a lookup.
	Port uint16 `json:"port"`
	// Address is what Host resolved to.
	Address string  `json:"address,omitempty"`
	Verdict Verdict `json:"verdict"`
	Reason  string  `json:"reason,omitempty"`
	// BytesSent and BytesReceived are counted as the guest sees them.
	BytesSent     int64     `json:"bytes_sent"`
	BytesReceived int64     `json:"bytes_received"`
	StartedAt     time.Time `json:"started_at"`
	EndedAt       time.Time `json:"ended_at"`
	// Secrets holds the Env of each secret that was put into a request.
	Secrets []string `json:"secrets,omitempty"`
	// Omitted counts the refusals before this one that came too fast to get a record each.
	Omitted int `json:"omitted,omitempty"`
}

// Hooks tell a Gate's owner what happens. Any may be nil. They are called from many goroutines,
// also from within SetAllow and Close, and never after Close has returned. They must not call
// those two, nor wait for a lock that is held around them.
type Hooks struct {
	Record func(Record)
	// Disturbed is called before the guest can see the failure.
	Disturbed func(code string)
	// Connecting is called when what will have a Record begins, and its result with that Record.
	Connecting func() (ended func(Record))
	// Requesting is called when a request to a secret's host begins, and its result with the reply's
	// status, or with 0 if there was none.
	Requesting func(Request) (ended func(status int))
}

// Request describes a request that a Gate reads. It has no path and no header, which may hold credentials.
type Request struct {
	Method, Scheme, Host string
	Port                 uint16
}

// refusals bounds the records of refusals, which cost a guest nothing to cause.
type refusals struct {
	limit *rate.Limiter

	mu      sync.Mutex
	last    Record
	omitted int
}

func newRefusals() *refusals { return &refusals{limit: rate.NewLimiter(10, 100)} }

// admit returns r, and whether to pass it on.
func (f *refusals) admit(r Record) (Record, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	// One getaddrinfo asks for a name several times.
	if r.Port == 0 && f.last.Port == 0 && r.Host == f.last.Host && r.StartedAt.Sub(f.last.StartedAt) < time.Second {
		return r, false
	}
	f.last = r
	if !f.limit.Allow() {
		f.omitted++
		return r, false
	}
	r.Omitted, f.omitted = f.omitted, 0
	return r, true
}

// rest returns the last refusal, if it was omitted.
func (f *refusals) rest() (Record, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	r, omitted := f.last, f.omitted
	r.Omitted, f.omitted = omitted-1, 0
	return r, omitted > 0
}
