package provision

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/internal/store"
)

var (
	// namePattern fits a Consul node, a Nomad namespace, the names of their policies, and a file.
	namePattern    = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)
	programPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)
)

func checkName(flag, name string) error {
	if !namePattern.MatchString(name) {
		return fmt.Errorf("%s %.80q must be 1 to 63 lower-case letters, digits and inner hyphens", flag, name)
	}
	return nil
}

func checkDNSName(flag, name string) error {
	_, notAddress := netip.ParseAddr(name)
	for label := range strings.SplitSeq(name, ".") {
		if !namePattern.MatchString(label) || notAddress == nil {
			return fmt.Errorf("%s %.80q must be a host name in lower case", flag, name)
		}
	}
	return nil
}

func checkAddress(flag, address string) error {
	ip, err := netip.ParseAddr(address)
	if err != nil || !ip.Is4() || !ip.IsGlobalUnicast() {
		return fmt.Errorf("%s %.80q must be the IPv4 address at which the other machines reach that one", flag, address)
	}
	return nil
}

// checkText refuses what a file of variables has no way to hold.
func checkText(flag, text string) error {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) {
		return fmt.Errorf("%s %.80q must be UTF-8 with no control character", flag, text)
	}
	return nil
}

func checkStore(location string) error {
	if !filepath.IsAbs(location) && !strings.HasPrefix(location, "s3://") && !strings.HasPrefix(location, "file:///") {
		return fmt.Errorf("--store %.80q must be an s3:// URL, or the absolute path of a directory that every machine mounts", location)
	}
	if err := store.CheckLocation(location); err != nil {
		return fmt.Errorf("--store: %w", err)
	}
	return checkText("--store", location)
}

func checkPrograms(flag string, names []string) error {
	for _, name := range names {
		if !programPattern.MatchString(name) {
			return fmt.Errorf("%s %.80q must be one name of letters, digits and . _ -", flag, name)
		}
	}
	return nil
}
