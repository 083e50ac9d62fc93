package store_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// isolateAWS hides the machine's AWS settings, and fails the test if the SDK asks for instance
// metadata, which it is told to look for on loopback.
func isolateAWS(t *testing.T) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	metadata := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		t.Errorf("the SDK asked for instance metadata: %s", r.URL)
		http.NotFound(w, r)
	}))
	t.Cleanup(metadata.Close)
	t.Setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.URL)
	t.Setenv("AWS_CONFIG_FILE", os.DevNull)
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", os.DevNull)
}

// seaweed starts SeaweedFS with a bucket named test, and logs the environment in.
func seaweed(t *testing.T) (endpoint string, client *s3.Client) {
	weed, err := toolchain.FromEnv().Get(t.Context(), "weed")
	require.NoError(t, err)
	dir, port := t.TempDir(), toolchaintest.Ports(t, 8)
	config := filepath.Join(dir, "s3.json")
	require.NoError(t, os.WriteFile(config, []byte(`{"identities": [{"name": "test",
		"credentials": [{"accessKey": "id", "secretKey": "secret"}], "actions": ["Admin"]}]}`), 0o600))
	args := []string{
		"server", "-dir=" + dir, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.ip.bind=127.0.0.1", "-s3.config=" + config,
		"-s3.port.iceberg=0", "-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=32",
		"-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock",
	}
	for i, part := range []string{"s3", "master", "volume", "filer"} {
		args = append(args, fmt.Sprintf("-%s.port=%d", part, port+i), fmt.Sprintf("-%s.port.grpc=%d", part, port+4+i))
		// SeaweedFS makes these whatever it is told.
		t.Cleanup(func() { os.Remove(fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%d.sock", part, port+4+i)) })
	}
	life, kill := context.WithCancel(context.Background())
	var log bytes.Buffer
	cmd := exec.CommandContext(life, weed, args...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = dir, []string{"HOME=" + dir, "TMPDIR=" + dir}, &log, &log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	running, exited := context.WithCancelCause(context.Background())
	go func() {
		// Pdeathsig fires when the starting thread ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		exited(cmd.Run())
	}()
	stop := func() {
		kill()
		<-running.Done()
	}
	t.Cleanup(func() {
		if stop(); t.Failed() {
			t.Logf("SeaweedFS said:\n%s", &log)
		}
	})

	t.Setenv("AWS_ACCESS_KEY_ID", "id")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "secret")
	endpoint = fmt.Sprintf("http://127.0.0.1:%d", port)
	client = s3.New(s3.Options{
		BaseEndpoint: &endpoint, Region: "us-east-1", UsePathStyle: true, RetryMaxAttempts: 1,
		Credentials: credentials.NewStaticCredentialsProvider("id", "secret", ""),
	})
	ctx, cancel := context.WithTimeout(running, 3*time.Minute)
	defer cancel()
	for {
		client.CreateBucket(ctx, &s3.CreateBucketInput{Bucket: new("test")})
		_, err := client.PutObject(ctx, &s3.PutObjectInput{Bucket: new("test"), Key: new("probe"), Body: bytes.NewReader(noise(1 << 20))})
		if err == nil {
			return endpoint, client
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-ctx.Done():
			t.Fatalf("SeaweedFS did not start: %v", err)
		}
	}
}

func TestBucket(t *testing.T) {
	isolateAWS(t)
	endpoint, client := seaweed(t)
	at := func(prefix string) string { return "s3://test/" + prefix + "?endpoint=" + endpoint }
	testBackend(t, func(*testing.T) string { return at(rand.Text()) })

	t.Run("damage", func(t *testing.T) {
		s := open(t, at("damage"))
		digest := put(t, s, noise(1))
		for _, object := range []string{"", "something else entirely"} {
			_, err := client.PutObject(t.Context(), &s3.PutObjectInput{Bucket: new("test"), Key: new("damage/" + objectName(digest)), Body: strings.NewReader(object)})
			require.NoError(t, err)
			require.ErrorIs(t, s.Verify(t.Context(), digest), store.ErrCorrupt)
			_, err = get(t, s, digest)
			require.ErrorIs(t, err, store.ErrCorrupt)
			_, err = s.Keep(t.Context(), digest)
			require.ErrorIs(t, err, store.ErrCorrupt)
		}
		_, err := s.Keep(t.Context(), put(t, s, noise(1)))
		require.NoError(t, err)
	})

	t.Run("a blob is downloaded once at most to be verified", func(t *testing.T) {
		target, err := url.Parse(endpoint)
		require.NoError(t, err)
		var downloads atomic.Int32
		counter := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/blobs/") {
				downloads.Add(1)
			}
			httputil.NewSingleHostReverseProxy(target).ServeHTTP(w, r)
		}))
		t.Cleanup(counter.Close)
		location := "s3://test/verify?endpoint=" + counter.URL
		writer := open(t, location)
		digest := put(t, writer, noise(1<<20))
		for want, s := range []*store.Store{writer, open(t, location)} {
			require.NoError(t, s.Verify(t.Context(), digest))
			require.NoError(t, s.Verify(t.Context(), digest))
			require.EqualValues(t, want, downloads.Load())
		}
	})

	t.Run("a missing bucket and a wrong login are not missing blobs", func(t *testing.T) {
		_, err := store.Open(t.Context(), "s3://absent?endpoint="+endpoint)
		require.ErrorContains(t, err, `bucket "absent" does not exist`)
		t.Setenv("AWS_SECRET_ACCESS_KEY", "wrong")
		_, err = get(t, open(t, at("login"), store.Lazy()), digestOf(nil))
		require.ErrorContains(t, err, "SignatureDoesNotMatch")
		require.NotErrorIs(t, err, store.ErrNotFound)
	})

	t.Run("no credentials", func(t *testing.T) {
		t.Setenv("AWS_ACCESS_KEY_ID", "")
		t.Setenv("AWS_SECRET_ACCESS_KEY", "")
		t.Setenv("AWS_DEFAULTS_MODE", "auto")
		_, err := store.Open(t.Context(), at(""))
		require.ErrorContains(t, err, "needs credentials")
	})

	// A proxy brings about what SeaweedFS cannot be told to do.
	target, _ := url.Parse(endpoint)
	proxy := httputil.NewSingleHostReverseProxy(target)
	var tamper atomic.Value
	proxy.ModifyResponse = func(r *http.Response) error {
		if strings.Contains(r.Request.URL.String(), "blobs") {
			tamper.Load().(func(*http.Response))(r)
		}
		return nil
	}
	front := httptest.NewServer(proxy)
	defer front.Close()
	through := func(t *testing.T, prefix string, f func(*http.Response)) *store.Store {
		tamper.Store(f)
		return open(t, "s3://test/"+prefix+"?endpoint="+front.URL)
	}

	t.Run("a cut connection is not corruption", func(t *testing.T) {
		digest := put(t, open(t, at("cut")), noise(1<<20))
		_, err := get(t, through(t, "cut", func(r *http.Response) {
			r.Body = struct {
				io.Reader
				io.Closer
			}{io.LimitReader(r.Body, 500_000), r.Body}
		}), digest)
		require.Error(t, err)
		require.NotErrorIs(t, err, store.ErrCorrupt)
	})

	t.Run("full", func(t *testing.T) {
		s := through(t, "full", func(r *http.Response) { r.StatusCode = http.StatusInsufficientStorage })
		_, err := s.Put(t.Context(), strings.NewReader("text"))
		require.ErrorIs(t, err, store.ErrNoSpace)
	})

	t.Run("keep makes an old blob young", func(t *testing.T) {
		then := time.Now().Add(-2 * time.Hour).UTC()
		s := through(t, "aged", func(r *http.Response) {
			if strings.Contains(r.Request.URL.Path, "/aged/blobs/") {
				r.Header.Set("Last-Modified", then.Format(http.TimeFormat))
			} else if r.Request.URL.Query().Has("list-type") {
				rewrite(r, "<LastModified>[^<]*", "<LastModified>"+then.Format(time.RFC3339))
			}
		})
		put(t, s, noise(1))
		_, err := s.Keep(t.Context(), put(t, s, noise(2)))
		require.NoError(t, err)
		collected, err := s.Collect(t.Context(), nil, time.Hour)
		require.NoError(t, err)
		require.Equal(t, 1, collected.Blobs)
		requireHolds(t, s, noise(2))
	})

	t.Run("an upload that was given up is removed", func(t *testing.T) {
		_, err := client.CreateMultipartUpload(t.Context(), &s3.CreateMultipartUploadInput{Bucket: new("test"), Key: new("parts/" + objectName(digestOf(nil)))})
		require.NoError(t, err)
		// SeaweedFS does not say when an upload began, as S3 does.
		began := time.Now().Add(-time.Hour).UTC().Format(time.RFC3339)
		s := through(t, "parts", func(r *http.Response) { rewrite(r, "<Upload>", "<Upload><Initiated>"+began+"</Initiated>") })
		for _, step := range []struct {
			minAge time.Duration
			want   int
		}{{2 * time.Hour, 0}, {0, 1}, {0, 0}} {
			collected, err := s.Collect(t.Context(), nil, step.minAge)
			require.NoError(t, err)
			require.Equal(t, step.want, collected.Temporaries)
		}
	})
}

func rewrite(r *http.Response, pattern, replacement string) {
	body, _ := io.ReadAll(r.Body)
	r.Body.Close()
	r.Body = io.NopCloser(bytes.NewReader(regexp.MustCompile(pattern).ReplaceAll(body, []byte(replacement))))
	r.Header.Del("Content-Length")
}
