package httpapi

import (
	"net/http"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/activity"
	"github.com/paddock-rl/paddock/internal/routes"
)

// operations names the routes that count as a tenant's activity.
var operations = map[*routes.Route]string{
	routes.CreateLease:    "lease",
	routes.CreateGroup:    "lease",
	routes.Exec:           "exec",
	routes.StartProcess:   "process",
	routes.ResetLease:     "reset",
	routes.CreateSnapshot: "snapshot",
	routes.ForkLease:      "fork",
}

// counted adds each call of serve to the window.
func counted(window *activity.Window, operation string, serve handler) handler {
	return func(w http.ResponseWriter, r request) error {
		began, reply := time.Now(), &outcome{ResponseWriter: w}
		err := serve(reply, r)
		now := time.Now()
		window.Add(now, r.tenant, operation, now.Sub(began), err != nil || reply.failed)
		return err
	}
}

// outcome notices an error that a node gave, which passes through as a reply.
type outcome struct {
	http.ResponseWriter
	failed bool
}

func (o *outcome) WriteHeader(status int) {
	o.failed = status >= http.StatusBadRequest
	o.ResponseWriter.WriteHeader(status)
}

func (o *outcome) Unwrap() http.ResponseWriter { return o.ResponseWriter }
