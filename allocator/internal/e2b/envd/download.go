package envd

import (
	"context"
	"fmt"
	"io"
	"mime"
	"net/http"
	"path"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

func (c *call) serveFiles(serve func(*call, context.Context) error) {
	// Signed URLs are for browsers, and no cookie grants anything here.
	c.w.Header().Set("Access-Control-Allow-Origin", "*")
	if err := c.try(c.r.Context(), serve); err != nil {
		c.drain()
		Fail(c.w, c.r, err)
	}
}

func (c *call) download(ctx context.Context) error {
	name, err := c.resolve(ctx, c.r.URL.Query().Get("path"))
	if err != nil {
		return err
	}
	if err := c.reportFaults(ctx); err != nil {
		return err
	}
	file, err := c.API.ReadFile(ctx, c.Lease, name)
	if err != nil {
		return err
	}
	defer file.Close()
	body, status, header := io.Reader(file), http.StatusOK, c.w.Header()
	if wanted := c.r.Header.Get("Range"); wanted != "" && c.r.Header.Get("If-Range") == "" {
		if body, status, err = c.part(ctx, name, file, wanted); err != nil {
			return err
		}
	}
	// A browser must not run what a sandbox wrote as a page of the allocator's.
	header.Set("Content-Type", "application/octet-stream")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": path.Base(name)}))
	header.Set("Accept-Ranges", "bytes")
	c.w.WriteHeader(status)
	if c.r.Method == http.MethodHead {
		return nil
	}
	if _, err := io.Copy(c.w, body); err != nil {
		panic(http.ErrAbortHandler) // so that a part cannot pass for the file
	}
	return nil
}

// part narrows a download to the range that is wanted. The native API has none, so what comes before is read too.
func (c *call) part(ctx context.Context, name string, file io.Reader, wanted string) (io.Reader, int, error) {
	info, err := c.API.Stat(ctx, c.Lease, name)
	if err == nil && info.Type == api.FileSymlink {
		info, err = c.API.Stat(ctx, c.Lease, info.Target)
	}
	if err != nil {
		return nil, 0, err
	}
	from, to, ok := parseRange(wanted, info.Size)
	if !ok || info.Size == 0 { // the files of /proc claim to be empty
		return file, http.StatusOK, nil
	}
	if from >= to {
		c.w.Header().Set("Content-Range", fmt.Sprintf("bytes */%d", info.Size))
		return nil, 0, failf(kind{"out_of_range", http.StatusRequestedRangeNotSatisfiable}, "%s has only %d bytes", name, info.Size)
	}
	if _, err := io.CopyN(io.Discard, file, from); err != nil {
		return nil, 0, fmt.Errorf("reading up to the range: %w", err)
	}
	c.w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", from, to-1, info.Size))
	c.w.Header().Set("Content-Length", strconv.FormatInt(to-from, 10))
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
