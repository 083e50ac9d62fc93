# The authors of one tenant's jobs. `paddock bootstrap` puts in its name.
# They get no file of an allocation, no host volume, and nothing of nodes or other namespaces.
namespace "TENANT" {
  capabilities = [
    "list-jobs",
    "parse-job",
    "read-job",
    "submit-job",
    "dispatch-job",
    "read-logs",
    "alloc-exec",
    "alloc-lifecycle",
    "list-scaling-policies",
    "read-scaling-policy",
    "read-job-scaling",
    "scale-job",
  ]
}
