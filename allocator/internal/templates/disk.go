package templates

import (
	"bytes"
	"context"
	"errors"

	"github.com/paddock-rl/paddock/api"
)

const (
	tailBytes  = 4 << 10
	probePath  = "/.paddock-probe"
	probeBytes = 64 << 10
)

// tail is the end of a command's output.
type tail []byte

func (t *tail) add(data []byte) {
	*t = append(*t, data...)
	*t = (*t)[max(0, len(*t)-tailBytes):]
}

// ranOutOfDisk tells whether a command failed for want of space. One that cleans up after itself leaves
// only its last words to show for it, and a silent one only the disk. It spoils the sandbox for a layer.
func (s *sandbox) ranOutOfDisk(ctx context.Context, last tail) bool {
	if bytes.Contains(bytes.ToLower(last), []byte("no space left on device")) {
		return true
	}
	err := s.client.WriteFile(ctx, s.id, probePath, bytes.NewReader(make([]byte, probeBytes)), api.WriteOptions{})
	refusal, refused := errors.AsType[*api.Error](err)
	return refused && isDiskFull(refusal)
}

func isDiskFull(e *api.Error) bool { return e.Code == api.CodeTooLarge && e.Fault == api.FaultGuest }
