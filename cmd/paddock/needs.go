package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// needsFlag gathers what a lease needs of its pool.
type needsFlag struct{ into **api.PoolNeeds }

func (needsFlag) Type() string   { return "KEY=VALUE" }
func (needsFlag) String() string { return "" }

func (f needsFlag) Set(text string) (err error) {
	if *f.into == nil {
		*f.into = &api.PoolNeeds{}
	}
	needs := *f.into
	words := map[string]*string{"runtime": &needs.Runtime, "node_class": &needs.NodeClass}
	numbers := map[string]*int{"vcpus": &needs.VCPUs, "memory_mb": &needs.MemoryMB, "disk_mb": &needs.DiskMB, "gpus": &needs.GPUs}
	for pair := range strings.SplitSeq(text, ",") {
		switch key, value, _ := strings.Cut(pair, "="); {
		case value == "":
			return errors.New("write it as KEY=VALUE")
		case words[key] != nil:
			*words[key] = value
		case numbers[key] != nil:
			if *numbers[key], err = strconv.Atoi(value); err != nil {
				return fmt.Errorf("%s must be a whole number, not %q", key, value)
			}
		default:
			return fmt.Errorf("%q is none of runtime, node_class, vcpus, memory_mb, disk_mb and gpus", key)
		}
	}
	return needs.Validate()
}
