# The allocator sizes every tenant's pools. read-job covers their allocations and evaluations.
namespace "*" {
  capabilities = [
    "list-jobs",
    "read-job",
    "list-scaling-policies",
    "read-scaling-policy",
    "read-job-scaling",
    "scale-job",
  ]
}
