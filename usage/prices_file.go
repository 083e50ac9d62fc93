package usage

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/api/strictjson"
)

// ParsePrices reads a file of prices, which is one JSON object.
func ParsePrices(text []byte) (prices Prices, _ error) {
	text = bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\ufeff")))
	if !utf8.Valid(text) {
		return prices, errors.New("it is not UTF-8")
	}
	if err := json.Unmarshal(text, new(json.RawMessage)); err != nil {
		return prices, fmt.Errorf("it is not JSON: %w", err)
	}
	if err := strictjson.Decode(text, &prices); err != nil {
		return prices, err
	}
	if prices.Default == (Rates{}) && len(prices.Pools) == 0 {
		return prices, errors.New(`it has no price; write it like {"default": {"slot_hour": 0.02}}`)
	}
	return prices, nil
}
