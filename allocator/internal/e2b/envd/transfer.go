package envd

import (
	"context"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// transfer is a download or an upload at /files, which is plain HTTP.
type transfer struct {
	native
	user *user
	w    http.ResponseWriter
	r    *http.Request
	// committed is set once the body is being read, after which the request cannot be tried again.
	committed bool
}

func (t *transfer) serve(direction func(context.Context) error) {
	// Signed URLs are for browsers, and no cookie grants anything here.
	t.w.Header().Set("Access-Control-Allow-Origin", "*")
	if err := t.try(t.r.Context(), &t.committed, direction); err != nil {
		t.drain()
		Fail(t.w, t.r, err)
	}
}

func (t *transfer) download(ctx context.Context) error {
	name, err := t.user.resolve(ctx, t.r.URL.Query().Get("path"))
	if err != nil {
		return err
	}
	if err := t.reportFaults(ctx); err != nil {
		return err
	}
	file, err := t.API.ReadFile(ctx, t.Lease, name)
	if err != nil {
		return err
	}
	defer file.Close()
	body, status, header := io.Reader(file), http.StatusOK, t.w.Header()
	if wanted := t.r.Header.Get("Range"); wanted != "" && t.r.Header.Get("If-Range") == "" {
		if body, status, err = t.part(ctx, name, file, wanted); err != nil {
			return err
		}
	}
	// A browser must not run what a sandbox wrote as a page of the allocator's.
	header.Set("Content-Type", "application/octet-stream")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": path.Base(name)}))
	header.Set("Accept-Ranges", "bytes")
	t.w.WriteHeader(status)
	if t.r.Method == http.MethodHead {
		return nil
	}
	if _, err := io.Copy(t.w, body); err != nil {
		panic(http.ErrAbortHandler) // so that a part cannot pass for the file
	}
	return nil
}

// part narrows a download to the range that is wanted. The native API has none, so what comes before is read too.
func (t *transfer) part(ctx context.Context, name string, file io.Reader, wanted string) (io.Reader, int, error) {
	info, err := t.API.Stat(ctx, t.Lease, name)
	if err == nil && info.Type == api.FileSymlink {
		info, err = t.API.Stat(ctx, t.Lease, info.Target)
	}
	if err != nil {
		return nil, 0, err
	}
	from, to, ok := parseRange(wanted, info.Size)
	if !ok || info.Size == 0 { // the files of /proc claim to be empty
		return file, http.StatusOK, nil
	}
	if from >= to {
		t.w.Header().Set("Content-Range", fmt.Sprintf("bytes */%d", info.Size))
		return nil, 0, failf(kind{"out_of_range", http.StatusRequestedRangeNotSatisfiable}, "%s has only %d bytes", name, info.Size)
	}
	if _, err := io.CopyN(io.Discard, file, from); err != nil {
		return nil, 0, fmt.Errorf("reading up to the range: %w", err)
	}
	t.w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", from, to-1, info.Size))
	t.w.Header().Set("Content-Length", strconv.FormatInt(to-from, 10))
	return io.LimitReader(file, to-from), http.StatusPartialContent, nil
}

// parseRange returns the offsets, to exclusive, of a Range header with one range. HTTP lets a server ignore any other.
func parseRange(header string, size int64) (from, to int64, ok bool) {
	spec, bytes := strings.CutPrefix(header, "bytes=")
	left, right, dash := strings.Cut(spec, "-")
	first, noFirst := strconv.ParseUint(left, 10, 63)
	last, noLast := strconv.ParseUint(right, 10, 63)
	switch {
	case !bytes || !dash:
	case left == "" && noLast == nil:
		return max(size-int64(last), 0), size, true
	case noFirst == nil && right == "":
		return int64(first), size, true
	case noFirst == nil && noLast == nil && first <= last:
		return int64(first), min(int64(last), size-1) + 1, true
	}
	return 0, 0, false
}

// maxUploads bounds the files of one request, and with that its reply.
const maxUploads = 10_000

type uploaded struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func (t *transfer) upload(ctx context.Context) error {
	metadata, err := metadataOf(t.r.Header)
	if err != nil {
		return err
	}
	// This also finds a paused sandbox while the body is still whole.
	if _, err := t.user.account(ctx); err != nil {
		return err
	}
	t.committed = true
	body, err := decompress(t.r.Body, t.r.Header.Get("Content-Encoding"))
	if err != nil {
		return err
	}
	var files []uploaded
	store := func(name string, content io.Reader) error {
		file, err := t.store(ctx, name, content, metadata)
		files = append(files, file)
		return err
	}
	name := t.r.URL.Query().Get("path")
	switch media, params, _ := mime.ParseMediaType(t.r.Header.Get("Content-Type")); media {
	case "multipart/form-data":
		err = eachPart(multipart.NewReader(body, params["boundary"]), name, store)
	case "application/octet-stream":
		err = store(name, body)
	default:
		err = failf(invalidArgument, "an upload must be multipart/form-data or application/octet-stream, not %.60q", media)
	}
	if err == nil {
		httpio.Reply(t.w, http.StatusOK, files)
	}
	return err
}

// formEscapes undoes what browsers and the SDKs do to the name of a file in a form.
var formEscapes = strings.NewReplacer("%22", `"`, "%0A", "\n", "%0D", "\r")

// eachPart passes on the files of a form, under their own names unless only is set.
func eachPart(form *multipart.Reader, only string, store func(string, io.Reader) error) error {
	for count := 0; ; {
		part, err := form.NextRawPart()
		// A form that is cut between two parts gives an error that wraps io.EOF.
		switch whole := err == io.EOF; {
		case whole && count > 0:
			return nil
		case whole:
			return failf(invalidArgument, `the form has no part named "file"`)
		case err != nil:
			return failf(invalidArgument, "the form is malformed: %.200v", err)
		case part.FormName() != "file":
			continue
		case count > 0 && only != "":
			return failf(invalidArgument, "an upload with a path takes one file; the first was written")
		case count == maxUploads:
			return failf(invalidArgument, "an upload takes at most %d files; those were written", maxUploads)
		}
		count++
		name := only
		if name == "" {
			// part.FileName would keep only the last element.
			_, params, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
			name = formEscapes.Replace(params["filename"])
		}
		if err := store(name, part); err != nil {
			return err
		}
	}
}

func (t *transfer) store(ctx context.Context, name string, content io.Reader, metadata map[string]string) (file uploaded, err error) {
	if name == "" {
		return file, failf(invalidArgument, "the upload has no path")
	}
	if name, err = t.user.resolve(ctx, name); err != nil {
		return file, err
	}
	file = uploaded{path.Base(name), name, "file", metadata}
	// A write replaces the file, so none of its earlier metadata stays.
	if err := t.API.WriteFile(ctx, t.Lease, name, content, api.WriteOptions{User: t.user.name()}); err != nil || len(metadata) == 0 {
		return file, err
	}
	_, err = t.API.SetAttributes(ctx, t.Lease, api.AttributesRequest{Path: name, Attributes: attributesOf(metadata)})
	return file, err
}

func attributesOf(metadata map[string]string) map[string]string {
	attributes := map[string]string{}
	for key, value := range metadata {
		attributes[metadataPrefix+key] = value
	}
	return attributes
}

// metadataOf reads the X-Metadata headers, and refuses bad ones before any file is written.
func metadataOf(header http.Header) (map[string]string, error) {
	metadata := map[string]string{}
	for name, values := range header {
		key, ok := strings.CutPrefix(strings.ToLower(name), "x-metadata-")
		if !ok {
			continue
		}
		if key == "" || strings.ContainsFunc(values[0], func(r rune) bool { return r < ' ' || r > '~' }) {
			return nil, failf(invalidArgument, "the metadata %.60q must have a key, and a value in printable ASCII", key)
		}
		metadata[key] = values[0]
	}
	if len(metadata) == 0 {
		return nil, nil
	}
	if err := (api.AttributesRequest{Path: "/", Attributes: attributesOf(metadata)}).Validate(); err != nil {
		return nil, failf(invalidArgument, "the metadata is kept as extended attributes, and does not fit: %v", err)
	}
	return metadata, nil
}

// drain reads the rest of a refused body, within bounds. The SDKs read no reply until they have written it all,
// and would report a broken connection in place of the cause.
func (t *transfer) drain() {
	const maxTime, maxBytes = 10 * time.Second, 1 << 30
	if t.r.ContentLength != 0 && http.NewResponseController(t.w).SetReadDeadline(time.Now().Add(maxTime)) == nil {
		_, _ = io.CopyN(io.Discard, t.r.Body, maxBytes)
		t.w.Header().Set("Connection", "close") // the deadline must not reach the next request
	}
}
