package leasehttp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

const (
	copyBytes = 256 << 10
	lingerFor = 5 * time.Second
)

var fileHandlers = handlers{
	routes.WriteFile:       uploading((*guest.Client).WriteFile),
	routes.WriteArchive:    uploading((*guest.Client).WriteArchive),
	routes.ReadFile:        readFile,
	routes.ReadArchive:     readArchive,
	routes.ReadDiff:        readDiff,
	routes.RemoveFile:      withJSON(removeFile),
	routes.StatFile:        describing((*guest.Client).Stat),
	routes.MakeDirectory:   describing((*guest.Client).MakeDir),
	routes.ListDirectory:   withJSON(listDirectory),
	routes.MoveFile:        withJSON(moveFile),
	routes.SetAttributes:   withJSON(setAttributes),
	routes.StartWatch:      withJSON(startWatch),
	routes.ReadWatchEvents: withJSON(readWatchEvents),
	routes.EndWatch:        withJSON(endWatch),
}

// onFile runs f in the sandbox, on the file that the request's query names.
func (r request) onFile(f func(*guest.Client, guest.File) error) error {
	query := r.URL.Query()
	if err := api.CheckPath("path", query.Get("path")); err != nil {
		return err
	}
	var mode uint64
	if query.Has("mode") {
		var err error
		if mode, err = strconv.ParseUint(query.Get("mode"), 8, 12); err != nil || mode == 0 {
			return api.Errorf(api.CodeInvalid, "mode must be octal, from 1 to 7777, not %q", query.Get("mode"))
		}
	}
	return r.lease.Do(r.Context(), func(b *instance.Instance, agent *guest.Client) error {
		file := b.File(query.Get("path"), query.Get("user"))
		file.Mode = uint32(mode)
		return f(agent, file)
	})
}

// upload is a request's body, refused once it passes api.MaxFileBytes.
type upload struct{ body io.Reader }

func (u upload) Read(p []byte) (int, error) {
	n, err := u.body.Read(p)
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return n, httpio.TooLarge(api.MaxFileBytes)
	}
	return n, err
}

// refuseUpload keeps the connection open until the allocator has read why, and hangs up. After a
// 100 Continue net/http would reset it at once, and the guest's full disk would pass for the platform's fault.
func refuseUpload(w http.ResponseWriter, r *http.Request, why error) {
	httpio.Fail(w, why)
	if control := http.NewResponseController(w); control.Flush() == nil && control.SetReadDeadline(time.Now().Add(lingerFor)) == nil {
		_, _ = io.Copy(io.Discard, r.Body) // however it ends, the connection is closed next
	}
}

// uploading makes a handler of a call that writes the request's body to the file which the query names.
func uploading(write func(*guest.Client, context.Context, guest.File, io.Reader) error) handler {
	return func(w http.ResponseWriter, r request) error {
		body := upload{http.MaxBytesReader(w, r.Body, api.MaxFileBytes)}
		err := r.onFile(func(agent *guest.Client, file guest.File) error { return write(agent, r.Context(), file, body) })
		if err == nil {
			w.WriteHeader(r.route.Status)
		}
		return err
	}
}

func removeFile(r request, _ httpio.NoBody) (any, error) {
	return nil, r.onFile(func(agent *guest.Client, file guest.File) error { return agent.Remove(r.Context(), file) })
}

func readFile(w http.ResponseWriter, r request) error {
	d := httpio.NewDownload(w, "application/octet-stream")
	return d.End(r.onFile(func(agent *guest.Client, file guest.File) error {
		body, size, err := agent.ReadFile(r.Context(), file, api.MaxFileBytes)
		if err != nil {
			return err
		}
		defer body.Close()
		d.Size = size
		// A small file is read whole before the reply begins, so that a guest that changes it
		// meanwhile gets the blame, where a cut connection would look like the platform's fault.
		var head bytes.Buffer
		if _, err := io.CopyN(&head, body, copyBytes); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if _, err := d.Write(head.Bytes()); err != nil || head.Len() < copyBytes {
			return err
		}
		_, err = io.CopyBuffer(d, body, make([]byte, copyBytes))
		return err
	}))
}

func readArchive(w http.ResponseWriter, r request) error {
	d := httpio.NewDownload(w, "application/x-tar")
	return d.End(r.onFile(func(agent *guest.Client, file guest.File) error {
		body, err := agent.ReadArchive(r.Context(), file, api.MaxFileBytes)
		if err != nil {
			return err
		}
		defer body.Close()
		_, err = io.CopyBuffer(d, body, make([]byte, copyBytes))
		return err
	}))
}

func readDiff(w http.ResponseWriter, r request) error {
	d := httpio.NewDownload(w, "application/x-tar")
	return d.End(r.lease.Do(r.Context(), func(b *instance.Instance, _ *guest.Client) error { return b.Diff(r.Context(), d) }))
}

// describing makes a handler of a call that describes the file which the query names.
func describing(describe func(*guest.Client, context.Context, guest.File) (api.FileInfo, error)) handler {
	return withJSON(func(r request, _ httpio.NoBody) (info any, err error) {
		err = r.onFile(func(agent *guest.Client, file guest.File) error {
			info, err = describe(agent, r.Context(), file)
			return err
		})
		return info, err
	})
}

func listDirectory(r request, _ httpio.NoBody) (any, error) {
	depth, err := r.number("depth", 1, 1, api.MaxDepth)
	if err != nil {
		return nil, err
	}
	var list api.FileList
	err = r.onFile(func(agent *guest.Client, file guest.File) error {
		list.Entries, err = agent.List(r.Context(), file, int(depth))
		return err
	})
	return list, err
}

// number reads a whole number from the query.
func (r request) number(name string, fallback, least, most int64) (int64, error) {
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

func moveFile(r request, body api.MoveRequest) (info any, err error) {
	err = r.lease.Do(r.Context(), func(b *instance.Instance, agent *guest.Client) error {
		info, err = agent.Move(r.Context(), b.File(body.From, ""), b.File(body.To, body.User))
		return err
	})
	return info, err
}

func setAttributes(r request, body api.AttributesRequest) (info any, err error) {
	err = r.lease.Do(r.Context(), func(b *instance.Instance, agent *guest.Client) error {
		info, err = agent.SetAttributes(r.Context(), b.File(body.Path, ""), body.Attributes)
		return err
	})
	return info, err
}

func startWatch(r request, body api.WatchRequest) (any, error) {
	return r.lease.Watch(r.Context(), body, r.idempotencyKey())
}

func readWatchEvents(r request, _ httpio.NoBody) (any, error) {
	from, err := r.number("from", -1, 0, math.MaxInt64)
	if err != nil {
		return nil, err
	}
	var seconds float64
	if query := r.URL.Query(); query.Has("wait_seconds") {
		text := query.Get("wait_seconds")
		seconds, err = strconv.ParseFloat(text, 64)
		if err != nil || math.IsNaN(seconds) || seconds < 0 || seconds > api.MaxWait.Seconds() {
			return nil, api.Errorf(api.CodeInvalid, "wait_seconds must be from 0 to %g, not %.40q", api.MaxWait.Seconds(), text)
		}
	}
	return r.lease.WatchEvents(r.Context(), r.PathValue("watch"), from, api.Duration(&seconds, 0))
}

func endWatch(r request, _ httpio.NoBody) (any, error) {
	return nil, r.lease.EndWatch(r.Context(), r.PathValue("watch"))
}
