package leasehttp

import (
	"context"
	"math"
	"net/http"
	"strconv"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// describing makes a handler of a call that describes the file which the query names.
func describing(call func(*guest.Client, context.Context, guest.File) (api.FileInfo, error)) handler {
	return func(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
		var info api.FileInfo
		err := onFile(r, l, func(ctx context.Context, agent *guest.Client, file guest.File) (err error) {
			info, err = call(agent, ctx, file)
			return err
		})
		return OK(w)(info, err)
	}
}

func listDirectory(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	depth, err := number(r, "depth", 1, 1, api.MaxDepth)
	if err != nil {
		return err
	}
	var list api.FileList
	err = onFile(r, l, func(ctx context.Context, agent *guest.Client, file guest.File) (err error) {
		list.Entries, err = agent.List(ctx, file, int(depth))
		return err
	})
	return OK(w)(list, err)
}

// number reads a whole number from the query.
func number(r *http.Request, name string, fallback, least, most int64) (int64, error) {
	if !r.URL.Query().Has(name) {
		return fallback, nil
	}
	text := r.URL.Query().Get(name)
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least || n > most {
		return 0, api.Errorf(api.CodeInvalid, "%s must be a whole number from %d to %d, not %.40q", name, least, most, text)
	}
	return n, nil
}

func move(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.MoveRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	var info api.FileInfo
	err := l.Do(func(b *instance.Instance, agent *guest.Client) (err error) {
		info, err = agent.Move(r.Context(), b.File(req.From, ""), b.File(req.To, req.User))
		return err
	})
	return OK(w)(info, err)
}

func setAttributes(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.AttributesRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	var info api.FileInfo
	err := l.Do(func(b *instance.Instance, agent *guest.Client) (err error) {
		info, err = agent.SetAttributes(r.Context(), b.File(req.Path, ""), req.Attributes)
		return err
	})
	return OK(w)(info, err)
}

func startWatch(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.WatchRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	return reply(w, http.StatusCreated)(l.Watch(r.Context(), req, key(r)))
}

func watchEvents(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	from, err := number(r, "from", -1, 0, math.MaxInt64)
	if err != nil {
		return err
	}
	var seconds float64
	if query := r.URL.Query(); query.Has("wait_seconds") {
		text := query.Get("wait_seconds")
		seconds, err = strconv.ParseFloat(text, 64)
		if err != nil || math.IsNaN(seconds) || seconds < 0 || seconds > api.MaxWait.Seconds() {
			return api.Errorf(api.CodeInvalid, "wait_seconds must be from 0 to %g, not %.40q", api.MaxWait.Seconds(), text)
		}
	}
	return OK(w)(l.WatchEvents(r.Context(), r.PathValue("watch"), from, api.Duration(&seconds, 0)))
}

func endWatch(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	return noContent(w, l.EndWatch(r.PathValue("watch")))
}

func account(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	user := r.URL.Query().Get("user")
	if err := api.CheckUser(user); err != nil {
		return err
	}
	return OK(w)(l.Account(user))
}

func usage(w http.ResponseWriter, _ *http.Request, l *lease.Lease) error { return OK(w)(l.Usage()) }
