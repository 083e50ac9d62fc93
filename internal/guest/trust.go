package guest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
)

const (
	// mainBundle is Debian's and Alpine's, and the one that TrustEnv names in every image.
	mainBundle = "/etc/ssl/certs/ca-certificates.crt"
	// rootFile is where update-ca-certificates looks, so the root outlasts a rebuilt bundle.
	rootFile       = "/usr/local/share/ca-certificates/paddock.crt"
	maxBundleBytes = 8 << 20
)

var bundles = []string{mainBundle, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}

// TrustEnv returns the variables for programs that bring their own roots. It needs Trust.
func TrustEnv() []string {
	env := []string{"NODE_EXTRA_CA_CERTS=" + rootFile}
	for _, name := range []string{
		"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "REQUESTS_CA_BUNDLE",
		"HTTPLIB2_CA_CERTS", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
	} {
		env = append(env, name+"="+mainBundle)
	}
	return env
}

// Trust adds a root in PEM to the guest's bundles of roots, and runs nothing from the image. An
// image without a bundle gets the node's, so that public hosts are trusted too. It is safe to
// repeat. A nil root only makes sure of the bundle.
func (c *Client) Trust(ctx context.Context, root []byte) error {
	held := map[string][]byte{}
	for _, path := range bundles {
		text, err := c.readBundle(ctx, path)
		if _, refused := errors.AsType[*Error](err); err != nil && !refused {
			return fmt.Errorf("reading %s: %w", path, err)
		}
		held[path] = text
	}
	changed := map[string][]byte{}
	if len(held[mainBundle]) == 0 {
		held[mainBundle] = publicRoots(held)
		changed[mainBundle] = held[mainBundle]
	}
	if len(root) > 0 {
		changed[rootFile] = root
		for path, text := range held {
			if (len(text) > 0 || path == mainBundle) && !bytes.Contains(text, root) {
				changed[path] = slices.Concat(text, []byte("\n"), root)
			}
		}
	}
	for path, text := range changed {
		if err := c.WriteFile(ctx, File{Path: path}, bytes.NewReader(text)); err != nil {
			return fmt.Errorf("writing %s: %w", path, err)
		}
	}
	return nil
}

func (c *Client) readBundle(ctx context.Context, path string) ([]byte, error) {
	body, _, err := c.ReadFile(ctx, File{Path: path}, maxBundleBytes)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	text, err := io.ReadAll(body)
	if err != nil {
		return nil, err
	}
	return text, nil
}

// publicRoots returns the first bundle that the guest holds, else the first that the node does.
func publicRoots(held map[string][]byte) []byte {
	for _, path := range bundles {
		if len(held[path]) > 0 {
			return held[path]
		}
	}
	for _, path := range bundles {
		if text, err := os.ReadFile(path); err == nil && len(text) > 0 {
			return text
		}
	}
	return nil
}
