package templates

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestALineThatAGapCutsDoesNotPassForAWholeOne(t *testing.T) {
	var log buildLog
	_, _ = log.Write([]byte("first\n131"))
	before, offset, _ := log.read(0)
	_, _ = log.Write([]byte("072\n" + strings.Repeat("1234567\n", logBytes/4) + "end\n"))
	after, _, _ := log.read(offset)

	lines := strings.SplitN(before+after, "\n", 4)
	require.Equal(t, "first", lines[0])
	require.Regexp(t, `^131 \[\d+ bytes of the log are left out\] \d*$`, lines[1])
	require.Equal(t, "1234567", lines[2])
}
