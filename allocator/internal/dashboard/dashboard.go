// Package dashboard serves the web dashboard: static files that hold no data, and call the API with a user's token.
package dashboard

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"fmt"
	"net/http"
	"path"
	"strings"
	"time"
)

// Path is where the page is.
const Path = "/dashboard/"

// policy allows the page's own files and the API, and no way to turn a string into markup or script.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

//go:embed static
var static embed.FS

// contentTypes does not depend on the host's mime.types.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8",
	".css":  "text/css; charset=utf-8",
	".js":   "text/javascript; charset=utf-8",
	".svg":  "image/svg+xml",
}

// Front serves the dashboard, and passes other requests on to next. It must come after whatever serves
// a sandbox's host names, so that the page never shares an origin with a sandbox's scripts.
func Front(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name, inside := strings.CutPrefix(r.URL.Path, Path)
		switch {
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
		case r.URL.Path+"/" == Path, r.URL.Path == "/" && strings.Contains(r.Header.Get("Accept"), "text/html"):
			// It is relative, for a proxy that puts the allocator under a prefix.
			w.Header().Set("Location", "."+Path)
			w.WriteHeader(http.StatusFound)
			return
		case inside && serveFile(w, r, name):
			return
		}
		next.ServeHTTP(w, r)
	})
}

func serveFile(w http.ResponseWriter, r *http.Request, name string) (found bool) {
	if name == "" {
		name = "index.html"
	}
	content, err := static.ReadFile("static/" + name)
	if err != nil {
		return false
	}
	header := w.Header()
	header.Set("Content-Type", contentTypes[path.Ext(name)])
	header.Set("Content-Security-Policy", policy)
	header.Set("Cross-Origin-Opener-Policy", "same-origin")
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-cache")
	header.Set("ETag", fmt.Sprintf(`"%.12x"`, sha256.Sum256(content)))
	http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(content))
	return true
}
