package api

import (
	"crypto/rand"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// NewID returns an id for a lease, a group or a snapshot. Ids sort by time, so lists are in the order of creation.
func NewID() string {
	return fmt.Sprintf("%08s%s", strconv.FormatInt(time.Now().UnixMilli(), 36), strings.ToLower(rand.Text()[:12]))
}

// IDTime returns when NewID made id, rounded down. It is the zero time for any other text.
func IDTime(id string) time.Time {
	if len(id) != 20 || strings.Trim(id, "0123456789abcdefghijklmnopqrstuvwxyz") != "" {
		return time.Time{}
	}
	ms, err := strconv.ParseInt(id[:8], 36, 64)
	if err != nil {
		return time.Time{}
	}
	return time.UnixMilli(ms)
}
