package usage_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/usage"
)

func TestAFileOfPricesIsReadWholeOrRefused(t *testing.T) {
	const good = `{"default": {"slot_hour": 2}}`
	for _, text := range []string{good, "\ufeff \r\n" + good + "\r\n"} {
		prices, err := usage.ParsePrices([]byte(text))
		require.NoError(t, err)
		require.Equal(t, new(2.0), prices.Default.SlotHour)
	}
	for cut := range len(good) {
		_, err := usage.ParsePrices([]byte(good[:cut]))
		require.Error(t, err)
	}
	for text, why := range map[string]string{
		"{nonsense": "not JSON", good + good: "goes on", good[:9]: "in the middle", "\xff\xfe{": "UTF-8", "{}": "no price", "null": "object",
		"[]": "object", `{"default": {"slot": 1}}`: "slot",
	} {
		_, err := usage.ParsePrices([]byte(text))
		require.ErrorContains(t, err, why, text)
	}
}
