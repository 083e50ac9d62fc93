package leasehttp

import (
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"syscall"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

var processHandlers = handlers{
	routes.Exec: withJSON(func(r request, body api.ExecRequest) (any, error) {
		return r.lease.Commands.Exec(r.Context(), body, r.idempotencyKey())
	}),
	routes.GetExec: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		return r.lease.Commands.Result(r.Context(), r.PathValue("exec"))
	}),
	routes.EndSession: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		return nil, r.lease.Commands.EndSession(r.Context(), r.PathValue("session"))
	}),
	routes.StartProcess: withJSON(func(r request, body api.ProcessRequest) (any, error) {
		return r.lease.Processes.Start(r.Context(), body, r.idempotencyKey())
	}),
	routes.ListProcesses: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		processes, err := r.lease.Processes.List(r.Context())
		r.lease.Processes.Seen(processes...)
		return api.ProcessList{Processes: processes}, err
	}),
	routes.GetProcess: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		process, err := r.lease.Processes.Get(r.Context(), r.PathValue("process"))
		r.lease.Processes.Seen(process)
		return process, err
	}),
	routes.KillProcesses: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		return nil, r.lease.Processes.KillAll(r.Context())
	}),
	routes.KillProcess: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		return nil, r.lease.Processes.Remove(r.Context(), r.PathValue("process"))
	}),
	routes.ResizeTerminal: withJSON(func(r request, size api.TerminalSize) (any, error) {
		return nil, r.lease.Processes.Resize(r.Context(), r.PathValue("process"), size)
	}),
	routes.SignalProcess: withJSON(signal),
	routes.WriteStdin:    withJSON(writeStdin),
	routes.FollowOutput:  followOutput,
}

func followOutput(w http.ResponseWriter, r request) error {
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
	if _, err := r.lease.Processes.Get(r.Context(), id); err != nil { // while an error can still have its status
		return err
	}

	w.Header().Set("Content-Type", "application/x-ndjson")
	encoder, control := json.NewEncoder(w), http.NewResponseController(w)
	_ = control.Flush() // a caller that has gone ends the call below
	var got outputSample
	exit, err := r.lease.Processes.Output(r.Context(), id, from, func(c guest.Chunk) error {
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
	got.record(r, exit)
	last := api.OutputEvent{Exit: exit}
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		last = api.OutputEvent{Error: refusal}
	} else if err != nil {
		panic(http.ErrAbortHandler)
	}
	_ = encoder.Encode(last) // nobody is left to tell
	return nil
}

// writeStdin streams the body, which is why it is not decoded.
func writeStdin(r request, _ httpio.NoBody) (any, error) {
	var closeAfter bool
	if text := r.URL.Query().Get("close"); text != "" {
		var err error
		if closeAfter, err = strconv.ParseBool(text); err != nil {
			return nil, api.Errorf(api.CodeInvalid, "close must be true or false, not %q", text)
		}
	}
	return nil, r.lease.Processes.Input(r.Context(), r.PathValue("process"), r.Body, closeAfter)
}

func signal(r request, body api.SignalRequest) (any, error) {
	number, err := api.ParseSignal(body.Signal)
	if err != nil {
		return nil, err
	}
	return nil, r.lease.Processes.Signal(r.Context(), r.PathValue("process"), syscall.Signal(number))
}
