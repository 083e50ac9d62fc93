package scaling

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const driverName = "paddock"

// spec is an elastic pool as one version of its job describes it.
type spec struct {
	Job
	group  string
	record ledger.Elastic
	// flaw says why the pool cannot be sized, if it cannot.
	flaw string
}

// poolKey names a pool of a job. Two jobs may want the same name, and the ledger gives it to one.
type poolKey struct{ namespace, job, pool string }

func keyOf(record ledger.Elastic) poolKey { return poolKey{record.Tenant, record.Job, record.Name} }

// specsOf returns the pools of a job whose group has an enabled scaling block, by name.
func specsOf(job *nomad.Job) map[string]spec {
	specs, tasks := map[string]spec{}, map[string]int{}
	if value(job.Stop) {
		return specs
	}
	for _, group := range job.TaskGroups {
		var pools []string
		for _, task := range group.Tasks {
			pool, _ := task.Config["pool"].(string)
			if task.Driver != driverName || pool == "" {
				continue
			}
			tasks[pool]++
			pools = append(pools, pool)
			if group.Scaling != nil && value(group.Scaling.Enabled) {
				specs[pool] = specOf(job, group, task, pool)
			}
		}
		for _, pool := range pools {
			tasks[pool] += len(pools) - 1
		}
	}
	for pool, s := range specs {
		if tasks[pool] > 1 {
			s.flaw = "an elastic pool must be one task of its job, and the only pool in its group"
			specs[pool] = s
		}
	}
	return specs
}

func specOf(job *nomad.Job, group *nomad.TaskGroup, task *nomad.Task, pool string) spec {
	s := spec{group: value(group.Name), Job: Job{
		Index: value(job.JobModifyIndex), Count: value(group.Count), Min: int(value(group.Scaling.Min)), Max: int(value(group.Scaling.Max)),
	}}
	var err error
	if s.Policy, err = ParsePolicy(group.Scaling.Policy); err != nil {
		s.flaw = "the policy in its job's scaling block is invalid: " + err.Error()
	}
	text := func(key, fallback string) string {
		set, _ := task.Config[key].(string)
		return cmp.Or(set, fallback)
	}
	number := func(key string, fallback int) int {
		set, _ := strconv.ParseFloat(fmt.Sprint(task.Config[key]), 64) // the driver refuses what is no number
		return cmp.Or(int(set), fallback)
	}
	resources := value(task.Resources)
	s.record = ledger.Elastic{
		Tenant: value(job.Namespace), Job: value(job.ID), Name: pool, Template: text("template", nodeapi.DefaultTemplate),
		Shape: api.Shape{
			Runtime: text("runtime", nodeapi.DefaultRuntime), VCPUs: number("vcpus", nodeapi.DefaultVCPUs),
			MemoryMB: max(value(resources.MemoryMB), value(resources.MemoryMaxMB)),
			DiskMB:   number("disk_mb", nodeapi.DefaultDiskMB), Processes: number("max_processes", nodeapi.DefaultProcesses),
		},
		Scaling: api.PoolScaling{Min: s.Min, Max: s.Max, Desired: s.Count},
	}
	for _, c := range slices.Concat(job.Constraints, group.Constraints, task.Constraints) {
		switch {
		case c.LTarget != "${node.class}":
		case slices.Contains([]string{"=", "==", "is"}, c.Operand):
			s.record.NodeClass = c.RTarget
		case slices.Contains([]string{"!=", "not"}, c.Operand) && c.RTarget == api.ClassGPU:
			s.record.NodeClass = cmp.Or(s.record.NodeClass, api.ClassCPU)
		}
	}
	for _, device := range resources.Devices {
		// A device's name is TYPE, VENDOR/TYPE or VENDOR/TYPE/MODEL.
		if parts := strings.Split(device.Name, "/"); parts[min(1, len(parts)-1)] == "gpu" {
			s.record.GPUs += int(cmp.Or(value(device.Count), 1))
		}
	}
	return s
}

// value reads one of the optional fields of Nomad's API.
func value[T any](field *T) (v T) {
	if field != nil {
		v = *field
	}
	return v
}

// allocsOf keeps the allocations of a group that Nomad has not finished with.
func allocsOf(stubs []*nomad.AllocationListStub, group string) (allocs []Alloc) {
	for _, stub := range stubs {
		a := Alloc{ID: stub.ID, Node: stub.NodeName}
		a.Index, _ = strconv.Atoi(strings.TrimSuffix(stub.Name[strings.LastIndex(stub.Name, "[")+1:], "]")) // JOB.GROUP[INDEX]
		wanted := stub.DesiredStatus == nomad.AllocDesiredStatusRun
		live := stub.ClientStatus == nomad.AllocClientStatusRunning || stub.ClientStatus == nomad.AllocClientStatusPending
		switch {
		case stub.TaskGroup != group:
			continue
		case live && wanted:
			a.State = Live
		case live:
			a.State = Stopping
		case wanted && stub.ClientStatus == nomad.AllocClientStatusUnknown:
			a.State = Disconnected
		case wanted && stub.NextAllocation == "":
			a.State = Failed
		default:
			continue
		}
		allocs = append(allocs, a)
	}
	return allocs
}

// DefaultShrinkDelay outlasts the gap between two steps of most trainers.
const DefaultShrinkDelay = 5 * time.Minute

// Policy is the policy block in a job's scaling block.
type Policy struct {
	// Warm is how many free slots to keep beyond those that are leased or waited for.
	Warm int
	// ShrinkDelay is how long slots must go unneeded, and also the least time between two shrinks.
	ShrinkDelay time.Duration
}

// ParsePolicy reads the block as Nomad's API gives it. Its error names the setting at fault.
func ParsePolicy(block map[string]any) (Policy, error) {
	policy := Policy{ShrinkDelay: DefaultShrinkDelay}
	for _, key := range slices.Sorted(maps.Keys(block)) {
		switch value := block[key]; key {
		case "warm":
			n, ok := value.(float64)
			if !ok || n < 0 || n > math.MaxInt32 || n != math.Trunc(n) {
				return Policy{}, fmt.Errorf("warm must be a whole number of slots, 0 or more, not %#v", value)
			}
			policy.Warm = int(n)
		case "shrink_delay":
			text, _ := value.(string)
			delay, err := time.ParseDuration(text)
			if err != nil || delay < time.Second {
				return Policy{}, fmt.Errorf(`shrink_delay must be a duration of a second or more, such as "5m", not %#v`, value)
			}
			policy.ShrinkDelay = delay
		default:
			return Policy{}, fmt.Errorf("there is no setting %q, only warm and shrink_delay", key)
		}
	}
	return policy, nil
}
