# The Consul and Nomad agents of one machine. `paddock bootstrap` puts in its name.
node "MACHINE" {
  policy = "write"
}

agent "MACHINE" {
  policy = "read"
}

# An agent compares its services with the catalog's. It writes each with the token that registered it.
service "paddock-node" {
  policy = "read"
}
