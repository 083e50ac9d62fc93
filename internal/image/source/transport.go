package source

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"syscall"
	"time"

	"github.com/hashicorp/go-cleanhttp"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/paddock-rl/paddock/internal/store/stall"
)

const (
	retries   = 7
	firstWait = 200 * time.Millisecond
	// longestWait caps Retry-After, which may name the next day.
	longestWait = time.Minute
)

// newTransport returns a transport that retries, and leaves redirects to its caller to judge.
func newTransport() http.RoundTripper {
	base := cleanhttp.DefaultPooledTransport()
	stall.Guard(base, stall.Limit)
	return &retryablehttp.RoundTripper{Client: &retryablehttp.Client{
		HTTPClient: &http.Client{
			Transport:     base,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
		RetryMax:     retries,
		RetryWaitMin: firstWait,
		RetryWaitMax: longestWait,
		CheckRetry:   worthRetrying,
		Backoff:      backoff,
		ErrorHandler: retryablehttp.PassthroughErrorHandler,
	}}
}

func worthRetrying(ctx context.Context, response *http.Response, err error) (bool, error) {
	if ctx.Err() != nil {
		return false, nil
	}
	if err != nil {
		return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET), nil
	}
	status := response.StatusCode
	return status == http.StatusTooManyRequests || status == http.StatusRequestTimeout || status >= 500 && status != http.StatusNotImplemented, nil
}

// backoff spreads out the many pulls of a data set that were turned away together.
func backoff(least, most time.Duration, attempt int, response *http.Response) time.Duration {
	wait := max(0, min(retryablehttp.DefaultBackoff(least, most, attempt, response), most))
	return wait + rand.N(wait/4+1)
}

// httpsOnly stops the library from falling back to HTTP, as it would for any private address.
type httpsOnly struct{ next http.RoundTripper }

func (t httpsOnly) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, fmt.Errorf("plain HTTP to %s needs the operator to list the registry as insecure", req.URL.Host)
	}
	return t.next.RoundTrip(req)
}
