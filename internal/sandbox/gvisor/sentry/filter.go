package sentry

import (
	"encoding/json"
	"fmt"
	"io"

	"gvisor.dev/gvisor/pkg/bpf"
	"gvisor.dev/gvisor/pkg/seccomp"
	"gvisor.dev/gvisor/pkg/sentry/platform"
	filter "gvisor.dev/gvisor/runsc/boot/filter/config"
	"gvisor.dev/gvisor/runsc/specutils"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// The filter names these two descriptors, so they have the same numbers in every sentry. gVisor puts the
// guest's stdio just above them.
const (
	controlFD  = 251
	procSelfFD = 252
)

// filterOptions are those that runsc would choose for the same sandbox.
func filterOptions(profile protocol.Profile) (filter.Options, error) {
	constructor, err := platform.Lookup(profile.Platform)
	if err != nil {
		return filter.Options{}, err
	}
	options := filter.Options{
		Platform: constructor.PrecompiledSeccompInfo()[0], VendorSyscalls: filter.HostVendorSyscalls(),
		HostFS: filter.HostFSReadOnly, ControllerFD: controlFD, ProcSelfFD: procSelfFD,
	}
	if profile.Mounts || profile.GPUs {
		options.HostFS = filter.HostFSReadWrite
	}
	if profile.GPUs {
		conf, err := settings(profile)
		if err != nil {
			return options, err
		}
		options.NVProxy = true
		options.NVProxyCaps, err = specutils.NVProxyDriverCapsAllowed(conf)
		return options, err
	}
	return options, nil
}

func filterKey(options filter.Options) string { return fmt.Sprint(options.ConfigKey(), options.Vars()) }

func buildFilter(options filter.Options) (protocol.Filter, error) {
	allowed, denied := filter.Rules(options)
	program := seccomp.Program{
		RuleSets: []seccomp.RuleSet{{Rules: denied}, {Rules: allowed, Action: seccomp.Allow}},
		Options:  filter.SeccompOptions(options),
	}
	instructions, _, err := program.Build()
	if err != nil {
		return protocol.Filter{}, fmt.Errorf("build the seccomp filter: %w", err)
	}
	return protocol.Filter{Key: filterKey(options), Program: bpf.ToBytecode(instructions)}, nil
}

// PrintFilter is protocol.CommandFilter.
func PrintFilter(r io.Reader, w io.Writer) error {
	var profile protocol.Profile
	if err := json.NewDecoder(r).Decode(&profile); err != nil {
		return err
	}
	options, err := filterOptions(profile)
	if err != nil {
		return err
	}
	built, err := buildFilter(options)
	if err != nil {
		return err
	}
	return json.NewEncoder(w).Encode(built)
}

// loadFilter puts every thread under the filter. One that does not fit this process, as when the driver's
// priority has changed since it was built, is built again.
func loadFilter(profile protocol.Profile, built protocol.Filter) error {
	options, err := filterOptions(profile)
	if err == nil && built.Key != filterKey(options) {
		built, err = buildFilter(options)
	}
	if err != nil {
		return err
	}
	instructions, err := bpf.ParseBytecode(built.Program)
	if err != nil {
		return err
	}
	return seccomp.SetFilter(instructions)
}
