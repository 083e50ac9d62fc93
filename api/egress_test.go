package api_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func TestOnlyARefusedListIsTooWide(t *testing.T) {
	require.True(t, api.IsEgressTooWide(fmt.Errorf("lease: %w", api.EgressTooWide(errors.New("a.test")))))
	require.False(t, api.IsEgressTooWide(api.Errorf(api.CodeForbidden, `the name of pool "egress" has gone to another tenant`)))
	require.False(t, api.IsEgressTooWide(nil))
}
