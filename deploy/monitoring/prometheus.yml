# Scrapes a cluster that `paddock configure` set up. Put in your machines' addresses.
global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Each allocator by its own address, and not through a load balancer: each has its own counters.
  - job_name: paddock-allocator
    scheme: https
    tls_config: {ca_file: /etc/prometheus/paddock-ca.pem}
    # Once there are tenants, only a token with the scope admin shows every pool.
    authorization: {credentials_file: /etc/prometheus/paddock-token}
    static_configs:
      - targets: ["10.0.0.1:4680"]

  # Each node's metrics_listen.
  - job_name: paddock-node
    static_configs:
      - targets: ["10.0.0.5:4682"]
