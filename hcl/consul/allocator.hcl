# The allocator of one server. `paddock bootstrap` puts in the server's name.
key_prefix "paddock/" {
  policy = "write"
}

# For the leader's lock and those of builds.
session "MACHINE" {
  policy = "write"
}

# For the nodes' health.
service "paddock-node" {
  policy = "read"
}

node_prefix "" {
  policy = "read"
}
