# A node's driver. Consul hides a key that may not be read, which the driver would take for a record
# that is gone, so all but the tenants and their tokens may be read.
key_prefix "paddock/" {
  policy = "read"
}

key_prefix "paddock/access/" {
  policy = "deny"
}

# Itself, and its claims to pools' names.
service "paddock-node" {
  policy = "write"
}

key_prefix "paddock/nodes/" {
  policy = "write"
}

key_prefix "paddock/pools/" {
  policy = "write"
}

# It pauses and ends leases, and settles grants that were never confirmed.
key_prefix "paddock/live/" {
  policy = "write"
}

key_prefix "paddock/ended/" {
  policy = "write"
}

key_prefix "paddock/groups/" {
  policy = "write"
}

key_prefix "paddock/snapshots/" {
  policy = "write"
}

key_prefix "paddock/snapshotnames/" {
  policy = "write"
}

# The first node or allocator records which store is the cluster's.
key "paddock/store=" {
  policy = "write"
}
