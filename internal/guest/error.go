package guest

import (
	"strings"
	"unicode"

	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

var (
	// ErrProtocol means that the guest sent something malformed or past a bound. It ends the client.
	ErrProtocol = channel.ErrProtocol
	// ErrBroken means that the channel closed under the call.
	ErrBroken = channel.ErrBroken
)

// Kind says why the agent refused a call.
type Kind string

// The kinds.
const (
	KindNotFound Kind = "not_found"
	KindInvalid  Kind = "invalid"
	KindNoSpace  Kind = "no_space"
	KindTooLarge Kind = "too_large"
	KindConflict Kind = "conflict"
	KindDenied   Kind = "denied"
	KindOther    Kind = "other"
)

// Error is the agent's refusal of a well-formed call.
type Error struct {
	Kind Kind
	// Message comes from the guest. It is one bounded line of printable text.
	Message string
}

func (e *Error) Error() string { return e.Message }

const maxMessage = 8 << 10

func refusal(e *wire.Error) *Error {
	kind := Kind(e.Kind)
	switch kind {
	case KindNotFound, KindInvalid, KindNoSpace, KindTooLarge, KindConflict, KindDenied:
	default:
		kind = KindOther
	}
	return &Error{Kind: kind, Message: printable(e.Message, maxMessage)}
}

// printable makes one line of the first limit bytes of a guest's text.
func printable(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, text[:min(len(text), limit)])
}
