package lease

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTTL(t *testing.T) {
	const length = time.Minute
	renew := func(t *testing.T, timer *ttl, want bool) { require.Equal(t, want, timer.renew(2*length)) }
	longCall := func(_ *testing.T, timer *ttl) {
		defer timer.hold()()
		time.Sleep(5 * length)
	}
	failedMove := func(t *testing.T, timer *ttl) {
		time.Sleep(length / 4)
		_, resume := timer.suspend()
		defer resume()
		renew(t, timer, false)
		time.Sleep(5 * length)
	}
	for name, test := range map[string]struct {
		fixed bool
		left  time.Duration
		use   func(*testing.T, *ttl)
		// want is when the TTL runs out, or 0 for never.
		want time.Duration
	}{
		"unused":                        {use: func(*testing.T, *ttl) {}, want: length},
		"what a move left":              {fixed: true, left: time.Second, use: func(*testing.T, *ttl) {}, want: time.Second},
		"stands during a call":          {use: longCall, want: 6 * length},
		"fixed runs during a call":      {fixed: true, use: longCall, want: length},
		"renewed":                       {fixed: true, use: func(t *testing.T, timer *ttl) { renew(t, timer, true) }, want: 2 * length},
		"whole after a failed move":     {use: failedMove, want: 6*length + length/4},
		"fixed loses nothing to a move": {fixed: true, use: failedMove, want: 6 * length},
		"stopped":                       {use: func(_ *testing.T, timer *ttl) { timer.stop() }},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				timer := &ttl{fixed: test.fixed, length: length}
				time.Sleep(2 * length)
				require.False(t, timer.due(), "before its start")

				var ranOut atomic.Int64
				began := time.Now()
				timer.alarm = func() {
					if timer.due() {
						ranOut.CompareAndSwap(0, int64(time.Since(began)))
					}
				}
				timer.start(test.left)
				test.use(t, timer)
				if test.want > 0 {
					require.Equal(t, test.want, timer.expiresAt().Sub(began))
				}
				time.Sleep(time.Hour)
				require.Equal(t, test.want, time.Duration(ranOut.Load()))
			})
		})
	}
}
