package main

import (
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/types"
)

// registry serves one image of one layer on loopback, and counts the bytes of it that are fetched.
// go-containerregistry's own registry would hold a pushed layer in memory.
type registry struct {
	server *httptest.Server
	layer  *os.File
	// ref is the image's reference, and size that of its layer as it is sent.
	ref    string
	size   int64
	served atomic.Int64
}

// serveImage makes an image with size bytes under /name, and nothing else: not even a shell.
func serveImage(ctx context.Context, dir, name string, size int) (*registry, error) {
	layer, err := os.Create(filepath.Join(dir, name+".tar.gz"))
	if err != nil {
		return nil, err
	}
	plain, packed := sha256.New(), sha256.New()
	zipper, _ := gzip.NewWriterLevel(io.MultiWriter(layer, packed), gzip.NoCompression) // the level is valid
	_, err = writeLayer(ctx, io.MultiWriter(zipper, plain), name, size)
	err = errors.Join(err, zipper.Close())
	written, seekErr := layer.Seek(0, io.SeekCurrent)
	if err := errors.Join(err, seekErr); err != nil {
		return nil, errors.Join(err, layer.Close())
	}

	config := fmt.Sprintf(`{"os":"linux","architecture":%q,"rootfs":{"type":"layers","diff_ids":[%q]}}`, runtime.GOARCH, digestOf(plain))
	configDigest := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(config)))
	const descriptor = `{"mediaType":%q,"digest":%q,"size":%d}`
	manifest := fmt.Sprintf(`{"schemaVersion":2,"mediaType":%q,"config":`+descriptor+`,"layers":[`+descriptor+`]}`,
		types.OCIManifestSchema1, types.OCIConfigJSON, configDigest, len(config), types.OCILayer, digestOf(packed), written)

	g := &registry{layer: layer, size: written}
	routes := http.NewServeMux()
	routes.Handle("GET /v2/{$}", document("application/json", "{}"))
	routes.Handle("GET /v2/"+name+"/manifests/", document(types.OCIManifestSchema1, manifest))
	routes.Handle("GET /v2/"+name+"/blobs/"+configDigest, document(types.OCIConfigJSON, config))
	routes.HandleFunc("GET /v2/"+name+"/blobs/"+digestOf(packed), func(w http.ResponseWriter, req *http.Request) {
		http.ServeContent(counted{w, &g.served}, req, "", time.Time{}, io.NewSectionReader(layer, 0, written))
	})
	g.server = httptest.NewServer(routes)
	g.ref = g.server.Listener.Addr().String() + "/" + name + ":latest"
	return g, nil
}

func (g *registry) close() error {
	g.server.CloseClientConnections()
	g.server.Close()
	return g.layer.Close()
}

func document(mediaType types.MediaType, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", string(mediaType))
		_, _ = io.WriteString(w, body) // the puller reports a cut reply
	}
}

type counted struct {
	http.ResponseWriter
	bytes *atomic.Int64
}

func (c counted) Write(p []byte) (int, error) {
	n, err := c.ResponseWriter.Write(p)
	c.bytes.Add(int64(n))
	return n, err
}
