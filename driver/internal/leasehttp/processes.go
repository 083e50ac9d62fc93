package leasehttp

import (
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"syscall"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/httpio"
)

func startProcess(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.ProcessRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	return reply(w, http.StatusCreated)(l.StartProcess(r.Context(), req, key(r)))
}

func listProcesses(w http.ResponseWriter, _ *http.Request, l *lease.Lease) error {
	processes, err := l.Processes()
	l.Seen(processes...)
	return OK(w)(api.ProcessList{Processes: processes}, err)
}

func killAll(w http.ResponseWriter, _ *http.Request, l *lease.Lease) error {
	return noContent(w, l.KillAll())
}

func showProcess(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	process, err := l.Process(r.PathValue("process"))
	l.Seen(process)
	return OK(w)(process, err)
}

func removeProcess(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	return noContent(w, l.RemoveProcess(r.PathValue("process")))
}

func output(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var from api.Offsets
	for name, offset := range map[string]*int64{"stdout": &from.Stdout, "stderr": &from.Stderr} {
		if text := r.URL.Query().Get(name); text != "" {
			var err error
			if *offset, err = strconv.ParseInt(text, 10, 64); err != nil || *offset < 0 {
				return api.Errorf(api.CodeInvalid, "%s must be an offset of 0 or more, not %q", name, text)
			}
		}
	}
	id := r.PathValue("process")
	if _, err := l.Process(id); err != nil { // while an error can still have its status
		return err
	}

	w.Header().Set("Content-Type", "application/x-ndjson")
	encoder, control := json.NewEncoder(w), http.NewResponseController(w)
	_ = control.Flush() // a caller that has gone ends the call below
	var got heard
	exit, err := l.Output(r.Context(), id, from, func(c guest.Chunk) error {
		got.add(c)
		event := api.OutputEvent{Stream: "stdout", Offset: c.Offset, Data: c.Data}
		if c.Stderr {
			event.Stream = "stderr"
		}
		return errors.Join(encoder.Encode(event), control.Flush())
	})
	if err != nil { // the reader did not see the process end
		exit = nil
	}
	got.record(r, l, exit)
	last := api.OutputEvent{Exit: exit}
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		last = api.OutputEvent{Error: refusal}
	} else if err != nil {
		panic(http.ErrAbortHandler)
	}
	_ = encoder.Encode(last) // nobody is left to tell
	return nil
}

func input(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var closeAfter bool
	if text := r.URL.Query().Get("close"); text != "" {
		var err error
		if closeAfter, err = strconv.ParseBool(text); err != nil {
			return api.Errorf(api.CodeInvalid, "close must be true or false, not %q", text)
		}
	}
	return noContent(w, l.Input(r.Context(), r.PathValue("process"), r.Body, closeAfter))
}

func signal(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.SignalRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	number, err := api.ParseSignal(req.Signal)
	if err != nil {
		return err
	}
	return noContent(w, l.Signal(r.PathValue("process"), syscall.Signal(number)))
}

func resize(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var size api.TerminalSize
	if err := httpio.Decode(w, r, &size); err != nil {
		return err
	}
	return noContent(w, l.Resize(r.PathValue("process"), size))
}
