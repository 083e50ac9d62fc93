version: "2"

run:
  allow-parallel-runners: true
  build-tags: [upgrade]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofumpt]

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - gocritic
    - misspell
    - modernize
    - nolintlint
    - revive
    - unconvert
    - unparam

  exclusions:
    presets: [std-error-handling]
    rules:
      - path: _test\.go
        linters: [bodyclose, errcheck, unparam]

  settings:
    modernize:
      # A literal that names its embedded type says which part of a request each field belongs to.
      disable: [embedlit]

    nolintlint:
      require-explanation: true
      require-specific: true

    revive:
      rules:
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,testing.TB,*rapid.T"
        - name: context-keys-type
        - name: dot-imports
        - name: error-naming
        - name: error-return
        - name: errorf
        - name: indent-error-flow
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: unreachable-code
        - name: var-declaration

    # Imports run one way: each directory has a list of what it may import of this module. Only the programs
    # in cmd/paddock, bench, compat and e2e have none, and no list names them. Tests may reach upwards for the real thing.
    depguard:
      rules:
        everywhere:
          list-mode: lax
          allow: [github.com/hashicorp/nomad/api]
          deny:
            - pkg: github.com/hashicorp/nomad
              desc: Nomad's root module is not open source; use nomad/api, or plugins/ for the plugin protocol
        gvisor:
          list-mode: lax
          files: ["!${config-path}/sandbox/gvisor/sentry/**"]
          deny:
            - pkg: gvisor.dev/gvisor
              desc: only the sentry links gVisor
        product:
          files: ["!$test", "!**/e2e/**", "!**/bench/**", "!**/*test/*.go", "!**/conformance/**"]
          deny:
            - pkg: github.com/paddock-rl/paddock/toolchain/toolchaintest
              desc: only for tests
        plugins:
          list-mode: lax
          files: ["${config-path}/plugins/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/plugins
            - github.com/paddock-rl/paddock/driver
            - github.com/paddock-rl/paddock/sandbox
            - github.com/paddock-rl/paddock/telemetry
            - github.com/paddock-rl/paddock/guest
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/version
          deny: &above
            - { pkg: github.com/paddock-rl/paddock, desc: imports run down the table in docs/architecture.md }
        soak:
          list-mode: lax
          files: ["${config-path}/soak/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/soak
            - github.com/paddock-rl/paddock/devcluster
            - github.com/paddock-rl/paddock/hcl
            - github.com/paddock-rl/paddock/rollout
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/clock
          deny: *above
        devcluster:
          list-mode: lax
          files: ["${config-path}/devcluster/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/devcluster
            - github.com/paddock-rl/paddock/provision
            - github.com/paddock-rl/paddock/hcl
            - github.com/paddock-rl/paddock/driver
            - github.com/paddock-rl/paddock/ledger
            - github.com/paddock-rl/paddock/image
            - github.com/paddock-rl/paddock/store
            - github.com/paddock-rl/paddock/egress
            - github.com/paddock-rl/paddock/toolchain
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/clock
          deny: *above
        doctor:
          list-mode: lax
          files: ["${config-path}/doctor/**", "${config-path}/sandbox/conformance/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/sandbox
            - github.com/paddock-rl/paddock/toolchain
            - github.com/paddock-rl/paddock/tools
            - github.com/paddock-rl/paddock/guest
          deny: *above
        # Provisioning downloads nothing, so it has no toolchain.
        provision:
          list-mode: lax
          files: ["${config-path}/provision/**", "${config-path}/hcl/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/hcl
            - github.com/paddock-rl/paddock/driver
            - github.com/paddock-rl/paddock/image
            - github.com/paddock-rl/paddock/store
            - github.com/paddock-rl/paddock/pki
            - github.com/paddock-rl/paddock/egress
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/clock
          deny: *above
        rollout:
          list-mode: lax
          files: ["${config-path}/rollout/**", "${config-path}/examples/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/rollout
            - github.com/paddock-rl/paddock/image/build
            - github.com/paddock-rl/paddock/egress/allow
            - github.com/paddock-rl/paddock/jsonl
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/clock
          deny: *above
        # What the allocator and the driver share belongs in api/node or ledger.
        allocator:
          list-mode: lax
          files: ["${config-path}/allocator/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/allocator
            - github.com/paddock-rl/paddock/ledger
            - github.com/paddock-rl/paddock/usage
            - github.com/paddock-rl/paddock/trajectory
            - github.com/paddock-rl/paddock/image
            - github.com/paddock-rl/paddock/snapshot
            - github.com/paddock-rl/paddock/store
            - github.com/paddock-rl/paddock/telemetry
            - github.com/paddock-rl/paddock/egress
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/clock
          deny: *above
        driver:
          list-mode: lax
          files: ["${config-path}/driver/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/driver
            - github.com/paddock-rl/paddock/ledger
            - github.com/paddock-rl/paddock/sandbox
            - github.com/paddock-rl/paddock/usage
            - github.com/paddock-rl/paddock/trajectory
            - github.com/paddock-rl/paddock/image
            - github.com/paddock-rl/paddock/snapshot
            - github.com/paddock-rl/paddock/store
            - github.com/paddock-rl/paddock/telemetry
            - github.com/paddock-rl/paddock/egress
            - github.com/paddock-rl/paddock/guest
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/clock
          deny: *above
        sandbox:
          list-mode: lax
          files: ["${config-path}/sandbox/**", "${config-path}/cmd/paddock-sentry/**", "!**/conformance/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/sandbox
            - github.com/paddock-rl/paddock/guest
          deny: *above
        usage:
          list-mode: lax
          files: ["${config-path}/usage/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/trajectory
            - github.com/paddock-rl/paddock/store
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/clock
          deny: *above
        image:
          list-mode: lax
          files: ["${config-path}/image/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/image
            - github.com/paddock-rl/paddock/store
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/xattr
          deny: *above
        store:
          list-mode: lax
          files: ["${config-path}/trajectory/**", "${config-path}/snapshot/**", "${config-path}/store/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/store
            - github.com/paddock-rl/paddock/api
          deny: *above
        telemetry:
          list-mode: lax
          files: ["${config-path}/telemetry/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/telemetry
            - github.com/paddock-rl/paddock/egress
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/version
          deny: *above
        egress:
          list-mode: lax
          files: ["${config-path}/egress/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/egress
          deny: *above
        toolchain:
          list-mode: lax
          files: ["${config-path}/toolchain/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/toolchain
            - github.com/paddock-rl/paddock/tools
          deny: *above
        guest:
          list-mode: lax
          files: ["${config-path}/guest/**", "${config-path}/cmd/paddock-guest/**", "${config-path}/cmd/paddock-init/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/guest
            - github.com/paddock-rl/paddock/version
            - github.com/paddock-rl/paddock/xattr
          deny:
            - { pkg: github.com/paddock-rl/paddock, desc: the guest imports nothing above it }
            - { pkg: go.opentelemetry.io, desc: nothing of a trace enters a sandbox }
        api:
          list-mode: lax
          files: ["${config-path}/replay/**", "${config-path}/ledger/**", "${config-path}/pki/**", "${config-path}/jsonl/**", "${config-path}/api/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/version
            - github.com/paddock-rl/paddock/clock
          deny: *above
        leaves:
          list-mode: lax
          files: ["${config-path}/clock/**", "${config-path}/tools/**", "${config-path}/version/**", "${config-path}/xattr/**", "!$test"]
          deny: *above
