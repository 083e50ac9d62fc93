package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image/source"
)

// funcFlag is a flag that hands each value to set. Its kind stands for the value in the help.
type funcFlag struct {
	kind string
	set  func(text string) error
}

func (f funcFlag) Type() string          { return f.kind }
func (funcFlag) String() string          { return "" }
func (f funcFlag) Set(text string) error { return f.set(text) }

// pairsFlag is a flag that is repeated to fill a map. Unlike pflag's own, it gives commas and quotes no meaning.
// With fromEnv, a bare KEY takes its value from the command's environment.
func pairsFlag(into *map[string]string, fromEnv bool) funcFlag {
	return funcFlag{"KEY=VALUE", func(text string) error {
		key, value, ok := strings.Cut(text, "=")
		if !ok && fromEnv {
			value, ok = os.LookupEnv(key)
		}
		if !ok || key == "" {
			return errors.New("write it as KEY=VALUE")
		}
		if *into == nil {
			*into = map[string]string{}
		}
		if old, ok := (*into)[key]; ok && old != value && !fromEnv {
			return fmt.Errorf("%s is already %q", key, old)
		}
		(*into)[key] = value
		return nil
	}}
}

// secondsFlag fills one of the API's optional periods from "90" or "1m30s".
func secondsFlag(into **float64) funcFlag {
	return funcFlag{"duration", func(text string) error {
		seconds, err := strconv.ParseFloat(text, 64)
		if err != nil {
			var d time.Duration
			d, err = time.ParseDuration(text)
			seconds = d.Seconds()
		}
		if err != nil || math.IsNaN(seconds) || seconds < 0 || seconds > time.Duration(math.MaxInt64).Seconds()/2 {
			return errors.New("write it as seconds, or like 90s, 5m or 1h30m")
		}
		*into = &seconds
		return nil
	}}
}

// allowFlag gathers an egress list. An empty value adds nothing, and so says "no network".
func allowFlag(into **api.Egress) funcFlag {
	return funcFlag{"HOST[:PORT]", func(text string) error {
		if *into == nil {
			*into = &api.Egress{Allow: []string{}}
		}
		(*into).Allow = append((*into).Allow, strings.Fields(strings.ReplaceAll(text, ",", " "))...)
		return nil
	}}
}

// imageFlag takes a reference that the cluster can pull.
func imageFlag(into *string) funcFlag {
	return funcFlag{"REF", func(text string) error {
		if source.IsLocal(text) {
			return errors.New("the cluster cannot read this machine's files: run 'paddock template build' first, and give --template")
		}
		*into = text
		return api.CheckImage("image", text)
	}}
}

// volumesFlag gathers mounts. A path may hold colons.
func volumesFlag(into *[]api.VolumeMount) funcFlag {
	return funcFlag{"NAME:PATH[:ro]", func(text string) error {
		name, place, ok := strings.Cut(text, ":")
		if !ok {
			return errors.New("write it as NAME:PATH, or NAME:PATH:ro")
		}
		if strings.ContainsRune(name, '/') || name == "." {
			return errors.New("NAME is a volume's, not a directory of this machine: copy files in with 'paddock lease cp'")
		}
		mount := api.VolumeMount{Name: name}
		mount.Path, mount.ReadOnly = strings.CutSuffix(place, ":ro")
		if !mount.ReadOnly {
			mount.Path = strings.TrimSuffix(place, ":rw")
		}
		// A misspelled option must not leave the volume writable.
		if i := strings.LastIndex(mount.Path, ":"); mount.Path == place && i >= 0 && !strings.Contains(place[i:], "/") {
			return fmt.Errorf("%q is neither ro nor rw; add :rw if it is part of the path", place[i+1:])
		}
		if strings.HasPrefix(mount.Path, "/") {
			mount.Path = path.Clean(mount.Path)
		}
		*into = append(*into, mount)
		return api.LeaseRequest{Volumes: *into}.Validate()
	}}
}

// onExpiryFlag takes one of the API's two words.
func onExpiryFlag(into *api.OnExpiry) funcFlag {
	return funcFlag{"end|pause", func(text string) error {
		*into = api.OnExpiry(text)
		return api.LeaseRequest{OnExpiry: *into}.Validate()
	}}
}

// snapshotFlag refuses an empty value: with an unset shell variable, the sandbox would silently start afresh.
func snapshotFlag(into *string) funcFlag {
	return funcFlag{"SNAPSHOT", func(text string) error {
		*into = text
		if text == "" {
			return errors.New("give a snapshot's id or name")
		}
		return api.ResetRequest{Snapshot: text}.Validate()
	}}
}

func addSnapshotFlag(cmd *cobra.Command, into *string, usage string) {
	cmd.Flags().Var(snapshotFlag(into), "snapshot", usage)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("snapshot", completeSnapshots))
}

func addPoolFlag(cmd *cobra.Command, into *string, usage string) {
	cmd.Flags().StringVarP(into, "pool", "p", "", usage)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("pool", completePools))
}

// addLeaseFlags adds the flags that say which sandbox to lease.
func addLeaseFlags(cmd *cobra.Command, req *api.LeaseRequest) {
	addPoolFlag(cmd, &req.Pool, "the pool to lease from (default: the one with the tenant's name, which is \"default\" at first)")
	cmd.Flags().Var(needsFlag(&req.Needs), "need",
		"in place of --pool, any pool that has this runtime, node_class, vcpus, memory_mb, disk_mb or gpus (repeatable)")
	cmd.Flags().StringVarP(&req.Template, "template", "t", "", "the template, as NAME or NAME@DIGEST (default: the pool's)")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("template", completeTemplates))
	cmd.Flags().Var(imageFlag(&req.Image), "image", "an image in a registry, in place of --template; its first use pulls it")
	cmd.Flags().Var(secondsFlag(&req.WaitSeconds), "wait", "how long to wait for a free slot, or for --image (default 1m)")
	cmd.Flags().Var(allowFlag(&req.Egress), "allow", "reach only this part of the pool's egress list; '' is no network (repeatable)")
	addSnapshotFlag(cmd, &req.Snapshot, "start from this snapshot, by id or name, in place of --template")
	cmd.Flags().VarP(volumesFlag(&req.Volumes), "volume", "v", "mount a volume; a writer makes it if it is missing (repeatable)")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("volume", completeMount))
}

// addLifeFlags adds the flags for a lease that outlives the command, and so has time between its calls.
func addLifeFlags(cmd *cobra.Command, req *api.LeaseRequest) {
	cmd.Flags().Var(secondsFlag(&req.TTLSeconds), "ttl", "end the lease after this long without a call (default 10m)")
	cmd.Flags().Var(onExpiryFlag(&req.OnExpiry), "on-expiry", "what the end of the TTL does to the lease (default end)")
	choices := []cobra.Completion{string(api.OnExpiryEnd), string(api.OnExpiryPause)}
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("on-expiry", cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)))
	cmd.Flags().Var(secondsFlag(&req.StandbyAfterSeconds), "standby-after", "sleep, background processes too, after this long without a call")
	cmd.Flags().BoolVar(&req.Checkpoint, "checkpoint", false, "save the sandbox after each command, so that the lease can outlive its node")
}

func addEnvFlag(cmd *cobra.Command, into *map[string]string) {
	cmd.Flags().VarP(pairsFlag(into, true), "env", "e", "set a variable; a bare KEY takes its value from your environment (repeatable)")
}

func addLabelFlag(cmd *cobra.Command, into *map[string]string, usage string) {
	cmd.Flags().VarP(pairsFlag(into, false), "label", "l", usage+" (repeatable)")
}

// addProgramFlags adds the flags that say how to run a program.
func addProgramFlags(cmd *cobra.Command, program *api.Program) {
	addEnvFlag(cmd, &program.Env)
	cmd.Flags().StringVarP(&program.User, "user", "u", "", "run as this user (default: the template's)")
	cmd.Flags().StringVar(&program.Cwd, "cwd", "", "run in this directory (default: the template's)")
}

// wantArgs checks the number of arguments, and names them when it is wrong. A negative most is no limit.
func wantArgs(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		usage := cmd.Parent().CommandPath() + " " + cmd.Use
		if len(args) < least {
			return fmt.Errorf("an argument is missing: %s", usage)
		}
		if most >= 0 && len(args) > most {
			return fmt.Errorf("unexpected argument %q: %s", args[most], usage)
		}
		return nil
	}
}

// newParentCommand returns a command that only holds others. Left to itself, cobra answers a misspelled one with help and exit code 0.
func newParentCommand(name, short string, children ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use:   name,
		Short: short,
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(children...)
	return cmd
}

// needsFlag gathers what a lease needs of its pool.
func needsFlag(into **api.PoolNeeds) funcFlag {
	return funcFlag{"KEY=VALUE", func(text string) (err error) {
		if *into == nil {
			*into = &api.PoolNeeds{}
		}
		needs := *into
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
	}}
}
