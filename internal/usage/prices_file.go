package usage

import (
	"errors"

	"github.com/paddock-rl/paddock/internal/strictjson"
)

// ParsePrices reads a file of prices, which is one JSON object.
func ParsePrices(text []byte) (prices Prices, _ error) {
	if err := strictjson.DecodeObject("it", text, &prices); err != nil {
		return prices, err
	}
	if prices.Default == (Rates{}) && len(prices.Pools) == 0 {
		return prices, errors.New(`it has no price; write it like {"default": {"slot_hour": 0.02}}`)
	}
	return prices, nil
}
