package envd

import (
	"context"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// maxUploads bounds the files of one request, and with that its reply.
const maxUploads = 10_000

type uploaded struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func (c *call) upload(ctx context.Context) error {
	metadata, err := metadataOf(c.r.Header)
	if err != nil {
		return err
	}
	// This also finds a paused sandbox while the body is still whole.
	if _, err := c.account(ctx); err != nil {
		return err
	}
	c.committed = true
	body, err := decompress(c.r.Body, c.r.Header.Get("Content-Encoding"))
	if err != nil {
		return err
	}
	var files []uploaded
	store := func(name string, content io.Reader) error {
		file, err := c.store(ctx, name, content, metadata)
		files = append(files, file)
		return err
	}
	name := c.r.URL.Query().Get("path")
	switch media, params, _ := mime.ParseMediaType(c.r.Header.Get("Content-Type")); media {
	case "multipart/form-data":
		err = eachPart(multipart.NewReader(body, params["boundary"]), name, store)
	case "application/octet-stream":
		err = store(name, body)
	default:
		err = failf(invalidArgument, "an upload must be multipart/form-data or application/octet-stream, not %.60q", media)
	}
	if err == nil {
		httpio.Reply(c.w, http.StatusOK, files)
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
		name := only
		if count++; name == "" {
			// part.FileName would keep only the last element.
			_, params, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
			name = formEscapes.Replace(params["filename"])
		}
		if err := store(name, part); err != nil {
			return err
		}
	}
}

func (c *call) store(ctx context.Context, name string, content io.Reader, metadata map[string]string) (file uploaded, err error) {
	if name == "" {
		return file, failf(invalidArgument, "the upload has no path")
	}
	if name, err = c.resolve(ctx, name); err != nil {
		return file, err
	}
	file = uploaded{path.Base(name), name, "file", metadata}
	// A write replaces the file, so none of its earlier metadata stays.
	if err := c.API.WriteFile(ctx, c.Lease, name, content, api.WriteOptions{User: c.user()}); err != nil || len(metadata) == 0 {
		return file, err
	}
	_, err = c.API.SetAttributes(ctx, c.Lease, api.AttributesRequest{Path: name, Attributes: attributesOf(metadata)})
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

// drain reads a refused body on, within bounds. The SDKs read no reply until they have written it all,
// and would report a broken connection in place of the cause.
func (c *call) drain() {
	const maxTime, maxBytes = 10 * time.Second, 1 << 30
	if c.r.ContentLength != 0 && http.NewResponseController(c.w).SetReadDeadline(time.Now().Add(maxTime)) == nil {
		_, _ = io.CopyN(io.Discard, c.r.Body, maxBytes)
		c.w.Header().Set("Connection", "close") // the deadline must not reach the next request
	}
}
