# A job may read secret/data/<namespace>/<job id>/*. The commands that install this policy, and put
# in the accessor of the JWT mount, are in docs/operations/install.md.
#
# The role's user_claim must be one that holds the namespace, as "sub" does. With the job's id alone,
# jobs of one name in two namespaces would share an alias, and each login would rewrite its metadata.
path "secret/data/{{identity.entity.aliases.JWT_ACCESSOR.metadata.nomad_namespace}}/{{identity.entity.aliases.JWT_ACCESSOR.metadata.nomad_job_id}}/*" {
  capabilities = ["read"]
}

# It may also make dynamic secrets from a role named <namespace>.<job id>, on any engine that serves
# creds/. No namespace has a dot in its name.
path "+/creds/{{identity.entity.aliases.JWT_ACCESSOR.metadata.nomad_namespace}}.{{identity.entity.aliases.JWT_ACCESSOR.metadata.nomad_job_id}}" {
  capabilities = ["read"]
}

# A lease_id in the body would override the one in the path.
path "sys/leases/revoke/+/creds/{{identity.entity.aliases.JWT_ACCESSOR.metadata.nomad_namespace}}.{{identity.entity.aliases.JWT_ACCESSOR.metadata.nomad_job_id}}/*" {
  capabilities      = ["update"]
  denied_parameters = { "lease_id" = [] }
}

# Vault's default policy grants this too, unless it has been edited.
path "sys/leases/renew" {
  capabilities = ["update"]
}
