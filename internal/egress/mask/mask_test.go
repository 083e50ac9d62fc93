package mask_test

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress/mask"
)

func TestSplittingChangesNothing(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func(longest int) string {
		text := make([]byte, 1+random.IntN(longest))
		for i := range text {
			text[i] = "ab"[random.IntN(2)]
		}
		return string(text)
	}
	for range 2000 {
		secrets, text := []string{word(5), word(5)}, word(40)
		want := []byte(text)
		for at := range text {
			for _, secret := range secrets {
				if strings.HasPrefix(text[at:], secret) {
					copy(want[at:], strings.Repeat("*", len(secret)))
				}
			}
		}
		var pieces, frames []byte
		var readers []io.Reader
		for rest, first := text, byte(1); rest != ""; first = 0 {
			n := 1 + random.IntN(min(len(rest), 6))
			pieces, rest = []byte(rest[:n]), rest[n:]
			readers = append(readers, bytes.NewReader(pieces))
			if rest == "" {
				first |= 0x80
			}
			frames = append(append(frames, 0x89, 0, first, byte(n)), pieces...) // a ping before each fragment
		}
		set := mask.New(secrets...)
		got, err := io.ReadAll(set.Reader(io.MultiReader(readers...)))
		require.NoError(t, err)
		require.Equal(t, string(want), string(got))

		frames, err = io.ReadAll(set.WebSocket(iotest.HalfReader(bytes.NewReader(frames))))
		require.NoError(t, err)
		var message, opcodes []byte
		for ; len(frames) > 0; frames = frames[2+frames[1]:] {
			if frames[0] != 0x89 {
				message = append(message, frames[2:2+frames[1]]...)
				opcodes = append(opcodes, frames[0])
			}
		}
		require.Equal(t, string(want), string(message))
		require.Contains(t, []string{"\x81", "\x01\x80"}, strings.ReplaceAll(string(opcodes), "\x00", ""))
	}
}

func TestEncodedForms(t *testing.T) {
	const secret = `s3/cr+et "<&>" value?`
	set := mask.New(secret)
	quoted, _ := json.Marshal(secret)
	forms := []string{string(quoted), url.QueryEscape(secret), url.PathEscape(secret)}
	for _, user := range []string{"", "a:", "ab:", "abc:"} {
		forms = append(forms, base64.StdEncoding.EncodeToString([]byte(user+secret)))
	}
	for _, form := range forms {
		require.Contains(t, set.String(form), strings.Repeat("*", len(secret)), form)
	}
	header := http.Header{"X-Echo": {"a topsecretvalue b"}, "X-Topsecretvalue": {"1"}}
	mask.New("topsecretvalue").Header(header)
	require.Equal(t, http.Header{"X-Echo": {"a ************** b"}}, header)
}

func TestABrokenStreamKeepsWhatWasHeld(t *testing.T) {
	broken := io.MultiReader(strings.NewReader("a secre"), iotest.ErrReader(io.ErrUnexpectedEOF))
	got, err := io.ReadAll(mask.New("secret").Reader(broken))
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	require.Equal(t, "a ", string(got))
}

func TestFramesThatCannotBeSearchedAreRefused(t *testing.T) {
	for _, frame := range []string{"\xc1\x01a", "\x81\x81abcde", "\x89\x7e\x01\x00", "\x81\x7f\xff\xff\xff\xff\xff\xff\xff\xff"} {
		_, err := io.ReadAll(mask.New("secret").WebSocket(strings.NewReader(frame)))
		require.ErrorContains(t, err, "WebSocket frame")
	}
}
