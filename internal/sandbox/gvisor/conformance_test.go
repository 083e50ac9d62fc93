package gvisor_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func config(t *testing.T, dir string) gvisor.Config {
	return gvisor.Config{Sentry: toolchaintest.Binary(t, "paddock-sentry"), Agent: toolchaintest.Binary(t, "paddock-guest"), Dir: dir}
}

func open(t *testing.T, dir string) conformance.Runtime {
	r, err := gvisor.New(config(t, dir))
	require.NoError(t, err)
	return r
}

func openRunsc(t *testing.T, dir string) conformance.Runtime {
	c := config(t, dir)
	var err error
	c.Runsc, err = toolchain.FromEnv().Get(context.WithoutCancel(t.Context()), "runsc")
	require.NoError(t, err)
	r, err := gvisor.New(c)
	require.NoError(t, err)
	return r
}

// onBothEngines runs a test in parallel under paddock-sentry and under runsc.
func onBothEngines(t *testing.T, test func(*testing.T, *conformance.Host)) {
	t.Parallel()
	for name, open := range map[string]conformance.Open[*testing.T]{"sentry": open, "runsc": openRunsc} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, conformance.NewHost(t, open))
		})
	}
}

func TestConformance(t *testing.T) { conformance.Run(t, open) }

func TestConformanceOfRunsc(t *testing.T) { conformance.Run(t, openRunsc) }
