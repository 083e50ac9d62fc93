package runcode

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/paddock-rl/paddock/internal/clock"
)

// longestSilence is under the idle timeout of common proxies.
const longestSilence = 30 * time.Second

// silence is how long the caller listens to nothing. verl hangs up when no byte has come for ten
// seconds more than the two timeouts together, but has no limit on the call as a whole.
func (r request) silence() time.Duration {
	return min(time.Duration((r.CompileTimeout+r.RunTimeout+5)*float64(time.Second)), longestSilence)
}

// heartbeat keeps the caller listening with a space after each silence, which JSON allows before a value.
// Nothing else may use w until stop has returned. That reports whether the reply has begun, with the status 200.
func heartbeat(ctx context.Context, w http.ResponseWriter, silence time.Duration) (stop func() (begun bool)) {
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan bool)
	go func() {
		begun := false
		for clock.Sleep(ctx, silence) == nil {
			if !begun {
				w.Header().Set("Content-Type", "application/json")
				w.Header().Set("X-Accel-Buffering", "no") // or nginx would hold the spaces back
				begun = true
			}
			// A caller that has gone ends ctx.
			_, _ = io.WriteString(w, " ")
			_ = http.NewResponseController(w).Flush()
		}
		ended <- begun
	}()
	return func() bool {
		cancel()
		return <-ended
	}
}
