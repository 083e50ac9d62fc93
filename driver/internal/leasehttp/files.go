package leasehttp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/httpio"
)

const (
	copyBytes = 256 << 10
	lingerFor = 5 * time.Second
)

// onFile runs f in the sandbox, on the file that the request's query names.
func onFile(r *http.Request, l *lease.Lease, f func(context.Context, *guest.Client, guest.File) error) error {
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
	return l.Do(func(b *instance.Instance, agent *guest.Client) error {
		file := b.File(query.Get("path"), query.Get("user"))
		file.Mode = uint32(mode)
		return f(r.Context(), agent, file)
	})
}

// upload is a request's body, refused once it passes the limit.
type upload struct{ body io.Reader }

func newUpload(w http.ResponseWriter, r *http.Request) upload {
	return upload{http.MaxBytesReader(w, r.Body, api.MaxFileBytes)}
}

func (u upload) Read(p []byte) (int, error) {
	n, err := u.body.Read(p)
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return n, httpio.TooLarge(api.MaxFileBytes)
	}
	return n, err
}

// refuseUpload keeps the connection open until the allocator has read why, and hangs up. After a
// 100 Continue net/http would reset it at once, and the guest's full disk would pass for a fault of ours.
func refuseUpload(w http.ResponseWriter, r *http.Request, why error) {
	httpio.Fail(w, why)
	if control := http.NewResponseController(w); control.Flush() == nil && control.SetReadDeadline(time.Now().Add(lingerFor)) == nil {
		_, _ = io.Copy(io.Discard, r.Body) // however it ends, the connection is closed next
	}
}

func writeFile(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	return noContent(w, onFile(r, l, func(ctx context.Context, agent *guest.Client, file guest.File) error {
		return agent.WriteFile(ctx, file, newUpload(w, r))
	}))
}

func writeArchive(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	return noContent(w, onFile(r, l, func(ctx context.Context, agent *guest.Client, file guest.File) error {
		return agent.WriteArchive(ctx, file, newUpload(w, r))
	}))
}

func removeFile(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	return noContent(w, onFile(r, l, func(ctx context.Context, agent *guest.Client, file guest.File) error {
		return agent.Remove(ctx, file)
	}))
}

func readFile(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	d := &download{w: w, contentType: "application/octet-stream", size: -1}
	return d.end(onFile(r, l, func(ctx context.Context, agent *guest.Client, file guest.File) (err error) {
		var body io.ReadCloser
		if body, d.size, err = agent.ReadFile(ctx, file, api.MaxFileBytes); err != nil {
			return err
		}
		defer body.Close()
		// A small file is read whole before the reply begins, so that a guest that changes it
		// meanwhile gets the blame, where a cut connection would look like our fault.
		var head bytes.Buffer
		if _, err := io.CopyN(&head, body, copyBytes); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if _, err := d.Write(head.Bytes()); err != nil || head.Len() < copyBytes {
			return err
		}
		return d.copy(body)
	}))
}

func readArchive(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	d := &download{w: w, contentType: "application/x-tar", size: -1}
	return d.end(onFile(r, l, func(ctx context.Context, agent *guest.Client, file guest.File) error {
		body, err := agent.ReadArchive(ctx, file, api.MaxFileBytes)
		if err != nil {
			return err
		}
		defer body.Close()
		return d.copy(body)
	}))
}

func readDiff(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	d := &download{w: w, contentType: "application/x-tar", size: -1}
	return d.end(l.Do(func(b *instance.Instance, _ *guest.Client) error { return b.Diff(r.Context(), d) }))
}

// download is a reply that begins with its first byte, so that an error before that is still an error reply.
type download struct {
	w           http.ResponseWriter
	contentType string
	size        int64
	begun       bool
}

func (d *download) Write(p []byte) (int, error) {
	if !d.begun {
		d.begun = true
		d.w.Header().Set("Content-Type", d.contentType)
		d.w.Header().Set("X-Content-Type-Options", "nosniff")
		if d.size >= 0 {
			d.w.Header().Set("Content-Length", strconv.FormatInt(d.size, 10))
		}
	}
	return d.w.Write(p)
}

func (d *download) copy(body io.Reader) error {
	_, err := io.CopyBuffer(d, body, make([]byte, copyBytes))
	return err
}

// end cuts the connection if the download failed after it began, so that it cannot pass for whole.
func (d *download) end(err error) error {
	if err != nil && d.begun {
		_ = http.NewResponseController(d.w).Flush() // the caller may need only what came first
		panic(http.ErrAbortHandler)
	}
	if err == nil {
		_, _ = d.Write(nil) // an empty file has headers too
	}
	return err
}
