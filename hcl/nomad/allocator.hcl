# The allocator sizes every tenant's pools. read-job covers a job's scaling policy, allocations and evaluations.
namespace "*" {
  capabilities = ["list-jobs", "read-job", "scale-job"]
}
