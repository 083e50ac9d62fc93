package build_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
)

// anyBase finds an empty image under every name.
type anyBase struct{ build.Host }

func (anyBase) Base(context.Context, string, io.Writer) (image.Manifest, error) {
	return image.Manifest{}, nil
}

func TestNestedVariablesAreBounded(t *testing.T) {
	for _, level := range []string{"${a-\\\n", "\"$\\\n{a-"} {
		for _, instruction := range []string{"RUN ", "USER ", "COPY <<E /a\n"} {
			text := "FROM a\n" + instruction + strings.Repeat(level, build.MaxBraced+1) + "x\nE\n"
			requireRefusal(t, build.Check(text), 0, "${ 10000 times at most")
		}
	}
	deepest := "FROM a\nUSER " + strings.Repeat("${a-", build.MaxBraced) + "x" + strings.Repeat("}", build.MaxBraced)
	require.NoError(t, build.Builder{Host: anyBase{}}.Plan(t.Context(), deepest))
}

// FuzzDockerfile has a Dockerfile planned, or refused as the user's mistake on one of its lines.
func FuzzDockerfile(f *testing.F) {
	for _, seed := range []string{
		"ARG T=1\nFROM --platform=$BUILDPLATFORM a:${T} AS b\nENV A=a B=\"${A:-c} ${T//1/2}\" C=${A##*a}${A%?}\nWORKDIR $A\nUSER ${U:+7}:8\nFROM b\nCOPY --from=0 --chmod=u+x a b",
		"FROM a\nRUN --mount=type=cache,target=/$c,uid=1,mode=7 <<-E cat\n\tb\nE\nRUN <<E\n#!/a\nE\nCOPY <<'F' <<G /d/\n$a\nF\n${b}\nG\nADD --link [\"a\", \"b\"]",
		"# escape=`\n# syntax=docker/dockerfile:1\nFROM a\nSHELL [\"a\"]\nCMD b `\n c\nENTRYPOINT []\nLABEL a=b\nEXPOSE 80\nVOLUME /v\nHEALTHCHECK --retries=1 CMD a\nSTOPSIGNAL 9",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if err := (build.Builder{Host: anyBase{}}).Plan(t.Context(), text); err != nil {
			refusal, ok := errors.AsType[*build.Error](err)
			require.True(t, ok, err)
			require.LessOrEqual(t, refusal.Line, 1+strings.Count(text, "\n"))
		}
	})
}
