package templates

import (
	"bytes"
	"fmt"
	"sync"
	"unicode/utf8"
)

// logBytes is how far a reader may lag behind a build before it misses some of the log.
const logBytes = 1 << 20

// buildLog keeps the end of a build's log for any number of readers, none of which can hold the build up.
type buildLog struct {
	mu sync.Mutex
	// text starts at the offset start of the whole log.
	text    []byte
	start   int64
	changed chan struct{}
}

func (l *buildLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = append(l.text, p...)
	if len(l.text) > 2*logBytes {
		drop := len(l.text) - logBytes
		l.text, l.start = bytes.Clone(l.text[drop:]), l.start+int64(drop)
	}
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
	return len(p), nil
}

func (l *buildLog) printf(format string, args ...any) {
	_, _ = fmt.Fprintf(l, format+"\n", args...)
}

// read returns what follows an offset, the offset after that, and a channel that is closed when there is more.
// It never ends in half a character, which JSON would corrupt.
func (l *buildLog) read(offset int64) (text string, next int64, changed <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if offset < l.start {
		text, offset = fmt.Sprintf("\n[%d bytes of the log are left out]\n", l.start-offset), l.start
	}
	rest := l.text[offset-l.start:]
	for i := len(rest) - 1; i >= 0 && i > len(rest)-utf8.UTFMax; i-- {
		if utf8.RuneStart(rest[i]) {
			if !utf8.FullRune(rest[i:]) {
				rest = rest[:i]
			}
			break
		}
	}
	if l.changed == nil {
		l.changed = make(chan struct{})
	}
	return text + string(rest), offset + int64(len(rest)), l.changed
}

func (l *buildLog) tail(limit int) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.text[max(len(l.text)-limit, 0):])
}
