package e2b

import (
	"net/http"
	"slices"

	"github.com/paddock-rl/paddock/api"
)

const everywhere = "0.0.0.0/0"

// rules say where a sandbox may connect. Allowing beats denying, and what neither names is allowed.
type rules struct {
	AllowOut []string `json:"allowOut"`
	DenyOut  []string `json:"denyOut"`
}

// egress returns nil for all that the pool allows, which is as much of the internet as there is.
func (r rules) egress(internet *bool) (*api.Egress, error) {
	switch {
	case slices.Contains(r.AllowOut, everywhere):
		return nil, nil
	case isFalse(internet), slices.Contains(r.DenyOut, everywhere):
		return &api.Egress{Allow: append([]string{}, r.AllowOut...)}, nil
	case len(r.DenyOut) > 0:
		return nil, unsupported("denying only some addresses, like "+quote(r.DenyOut[0])+",", "deny "+everywhere+" and list the rest in allowOut")
	case len(r.AllowOut) > 0:
		return nil, api.Errorf(api.CodeInvalid, "allowOut shuts nothing out by itself; put %s in denyOut as well", everywhere)
	default:
		return nil, nil
	}
}

func setNetwork(c call) (int, any, error) {
	var request struct {
		rules
		AllowInternetAccess *bool `json:"allow_internet_access"`
	}
	lease, err := c.decodeFor(&request)
	if err != nil {
		return 0, nil, err
	}
	egress, err := request.egress(request.AllowInternetAccess)
	switch {
	case err != nil:
	case egress == nil:
		_, err = c.api.ResetEgress(c.Context(), lease.ID)
	default:
		_, err = c.api.SetEgress(c.Context(), lease.ID, *egress)
	}
	return http.StatusNoContent, nil, err
}
