openapi: 3.0.3
info:
  title: Paddock
  version: "1"
  description: >-
    Leases on sandboxes, and commands and files in them. Unknown fields and query parameters are
    refused by name. An empty body reads as {}.

    The x-paddock of an operation has what OpenAPI cannot say. "scope" is what the token must have.
    "once" forbids the repeat of a request that may have arrived; any other may be repeated, a POST
    under the same Idempotency-Key. "forwarded" says that the lease's node serves it. "record" is how
    the request enters the trajectory, where it has no kind of record of its own. "anyMethod" names
    an operation that is the same for every method.
  license: {name: MPL-2.0}
security:
  - token: []

paths:
  /healthz:
    get:
      operationId: health
      summary: Say that this allocator is serving
      security: []
      responses:
        "200": {description: It is., content: {text/plain: {schema: {type: string}}}}
        default: {$ref: "#/components/responses/Error"}
  /metrics:
    get:
      operationId: metrics
      summary: Read this allocator's metrics
      description: A token decides which pools' series are shown. Without one there are none, once the cluster has a second tenant.
      security: []
      responses:
        "200": {description: Prometheus text., content: {text/plain: {schema: {type: string}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/openapi.yaml:
    get:
      operationId: openAPI
      summary: Read this document
      security: []
      responses:
        "200": {description: This document., content: {application/yaml: {}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/pools:
    get:
      operationId: listPools
      x-paddock: {scope: read}
      summary: Count each pool's slots
      responses:
        "200":
          description: The pools, by name.
          content: {application/json: {schema: {$ref: "#/components/schemas/PoolList"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/usage:
    get:
      operationId: sumUsage
      x-paddock: {scope: read}
      summary: Sum what leases and pools have used
      description: The figures lag by up to a minute. docs/operations/observability.md defines them.
      parameters:
        - {name: since, in: query, description: Rounded down to the hour. By default a day before the end., schema: {type: string, format: date-time}}
        - {name: until, in: query, description: Rounded up to the hour. By default now., schema: {type: string, format: date-time}}
        - {name: by, in: query, description: "What the rows differ in: tenant, pool, lease or label:KEY.", schema: {type: array, items: {type: string}}}
        - {name: tenant, in: query, description: "The token's own by default. Another, or * for all, needs the scope admin.", schema: {type: string}}
        - {name: pool, in: query, schema: {type: string}}
        - {name: lease, in: query, schema: {type: string}}
        - {$ref: "#/components/parameters/Label"}
      responses:
        "200":
          description: The sums, in the order of their groups.
          content: {application/json: {schema: {$ref: "#/components/schemas/UsageReport"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/nodes:
    get:
      operationId: listNodes
      x-paddock: {scope: read}
      summary: List the nodes that have slots of the tenant's pools, with only those slots
      responses:
        "200":
          description: The nodes, by name.
          content: {application/json: {schema: {$ref: "#/components/schemas/NodeList"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/activity:
    get:
      operationId: getActivity
      x-paddock: {scope: read}
      summary: Count and time the tenant's calls of the last ten minutes, at the allocator that answers
      responses:
        "200":
          description: The window.
          content: {application/json: {schema: {$ref: "#/components/schemas/Activity"}}}
        default: {$ref: "#/components/responses/Error"}

  /v1/tenant:
    get:
      operationId: getOwnTenant
      x-paddock: {scope: read}
      summary: Describe the token's tenant
      responses:
        "200":
          description: The tenant, with what it uses.
          content: {application/json: {schema: {$ref: "#/components/schemas/Tenant"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/tenants:
    get:
      operationId: listTenants
      x-paddock: {scope: admin}
      summary: List tenants
      responses:
        "200":
          description: The tenants, by name.
          content: {application/json: {schema: {$ref: "#/components/schemas/TenantList"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/tenants/{tenant}:
    parameters: [{name: tenant, in: path, required: true, schema: {type: string}}]
    get:
      operationId: getTenant
      x-paddock: {scope: admin}
      summary: Describe a tenant
      responses:
        "200":
          description: The tenant, with what it uses.
          content: {application/json: {schema: {$ref: "#/components/schemas/Tenant"}}}
        default: {$ref: "#/components/responses/Error"}
    put:
      operationId: putTenant
      x-paddock: {scope: admin}
      summary: Make a tenant, or replace its quota
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/TenantRequest"}}}
      responses:
        "200":
          description: The tenant.
          content: {application/json: {schema: {$ref: "#/components/schemas/Tenant"}}}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: deleteTenant
      x-paddock: {scope: admin}
      summary: Delete a tenant that has no leases and no volumes, with its tokens, templates and snapshots
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/tenants/{tenant}/templates:
    parameters: [{name: tenant, in: path, required: true, schema: {type: string}}]
    post:
      operationId: shareTemplate
      x-paddock: {scope: admin}
      summary: Give a tenant one of the default tenant's templates
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ShareRequest"}}}
      responses:
        "200":
          description: The tenant's template.
          content: {application/json: {schema: {$ref: "#/components/schemas/Template"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/tokens:
    post:
      operationId: createToken
      x-paddock: {scope: admin, once: true}
      summary: Make a token
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/TokenRequest"}}}
      responses:
        "201":
          description: The token. No other reply has its secret.
          content: {application/json: {schema: {$ref: "#/components/schemas/Token"}}}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: listTokens
      x-paddock: {scope: admin}
      summary: List tokens in the order of their creation
      parameters: [{name: tenant, in: query, schema: {type: string}}]
      responses:
        "200":
          description: The tokens.
          content: {application/json: {schema: {$ref: "#/components/schemas/TokenList"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/tokens/{token}:
    parameters: [{name: token, in: path, required: true, description: Its id., schema: {type: string}}]
    delete:
      operationId: revokeToken
      x-paddock: {scope: admin}
      summary: Revoke a token, and cut its calls
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}

  /v1/templates:
    post:
      operationId: buildTemplate
      x-paddock: {scope: templates}
      summary: Build a template, and point a name at it
      description: Requests for the same content share one build. The name is written only while the caller is connected.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/TemplateRequest"}}}
      responses:
        "200":
          description: One event a line, sent as it comes. The last has the template or an error.
          content: {application/x-ndjson: {schema: {$ref: "#/components/schemas/BuildEvent"}}}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: listTemplates
      x-paddock: {scope: read}
      summary: List templates by name, without their layers and configuration
      parameters:
        - {name: prefix, in: query, description: What the names start with., schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
        - {name: next, in: query, description: From the page before., schema: {type: string}}
      responses:
        "200":
          description: One page.
          content: {application/json: {schema: {$ref: "#/components/schemas/TemplateList"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/templates/{name}:
    parameters: [{name: name, in: path, required: true, description: A GET also takes name@digest., schema: {type: string}}]
    get:
      operationId: getTemplate
      x-paddock: {scope: read}
      summary: Describe a template
      responses:
        "200":
          description: The template.
          content: {application/json: {schema: {$ref: "#/components/schemas/Template"}}}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: deleteTemplate
      x-paddock: {scope: templates}
      summary: Remove a name, and leave its leases alone
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/layers/{digest}:
    parameters: [{name: digest, in: path, required: true, description: Of the uncompressed tar., schema: {$ref: "#/components/schemas/Digest"}}]
    get:
      operationId: getLayer
      x-paddock: {scope: templates}
      summary: Find out whether a layer has to be uploaded
      responses:
        "200":
          description: The store has it.
          content: {application/json: {schema: {$ref: "#/components/schemas/Layer"}}}
        default: {$ref: "#/components/responses/Error"}
    put:
      operationId: putLayer
      x-paddock: {scope: templates}
      summary: Upload a layer or a build context, as a tar that is plain or in gzip, zstd or bzip2
      requestBody: {$ref: "#/components/requestBodies/Bytes"}
      responses:
        "200":
          description: It is stored.
          content: {application/json: {schema: {$ref: "#/components/schemas/Layer"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/prefetch:
    post:
      operationId: prefetch
      x-paddock: {scope: leases}
      summary: Have nodes fetch what will soon be leased, and build the images that are missing
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/PrefetchRequest"}}}
      responses:
        "202":
          description: The work has begun.
          content: {application/json: {schema: {$ref: "#/components/schemas/Prefetched"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/store/collect:
    post:
      operationId: collectStore
      x-paddock: {scope: admin}
      summary: Remove the old blobs that nothing refers to
      responses:
        "200":
          description: What was removed.
          content: {application/json: {schema: {$ref: "#/components/schemas/Collected"}}}
        default: {$ref: "#/components/responses/Error"}

  /v1/snapshots:
    get:
      operationId: listSnapshots
      x-paddock: {scope: read}
      summary: List snapshots in the order of their creation
      parameters:
        - {name: lease, in: query, description: The lease that they were taken of., schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
        - {name: next, in: query, description: From the page before., schema: {type: string}}
      responses:
        "200":
          description: One page.
          content: {application/json: {schema: {$ref: "#/components/schemas/SnapshotList"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/snapshots/{snapshot}:
    parameters: [{name: snapshot, in: path, required: true, description: An id or a name., schema: {type: string}}]
    get:
      operationId: getSnapshot
      x-paddock: {scope: read}
      summary: Describe a snapshot
      responses:
        "200": {$ref: "#/components/responses/Snapshot"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: deleteSnapshot
      x-paddock: {scope: leases}
      summary: Delete a snapshot, which may be gone already, and leave the leases that started from it alone
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}

  /v1/volumes:
    post:
      operationId: createVolume
      x-paddock: {scope: leases}
      summary: Make an empty volume, or return the one that has the name
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/VolumeRequest"}}}
      responses:
        "201": {$ref: "#/components/responses/Volume"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: listVolumes
      x-paddock: {scope: read}
      summary: List volumes
      responses:
        "200":
          description: The volumes, by name.
          content: {application/json: {schema: {$ref: "#/components/schemas/VolumeList"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/volumes/{volume}:
    parameters: [{name: volume, in: path, required: true, schema: {type: string}}]
    get:
      operationId: getVolume
      x-paddock: {scope: read}
      summary: Describe a volume
      responses:
        "200": {$ref: "#/components/responses/Volume"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: deleteVolume
      x-paddock: {scope: leases}
      summary: Delete a volume that no lease has, and its files
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}

  /v1/leases:
    post:
      operationId: createLease
      x-paddock: {scope: leases}
      summary: Lease a sandbox
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/LeaseRequest"}}}
      responses:
        "201": {$ref: "#/components/responses/Lease"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: listLeases
      x-paddock: {scope: read}
      summary: List leases in the order of their creation
      parameters:
        - $ref: "#/components/parameters/Label"
        - name: state
          in: query
          description: The states to show. The default is all but ended.
          schema: {type: array, items: {$ref: "#/components/schemas/State"}}
        - {name: order, in: query, description: Which come first., schema: {type: string, enum: [oldest, newest], default: oldest}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
        - {name: next, in: query, description: From the page before., schema: {type: string}}
      responses:
        "200":
          description: One page.
          content: {application/json: {schema: {$ref: "#/components/schemas/LeaseList"}}}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: releaseLeases
      x-paddock: {scope: leases}
      summary: Release every lease that has the labels, of which there must be at least one
      parameters: [{$ref: "#/components/parameters/Label"}]
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/lease-groups:
    post:
      operationId: createGroup
      x-paddock: {scope: leases}
      summary: Lease several sandboxes, all or none
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/GroupRequest"}}}
      responses:
        "201": {$ref: "#/components/responses/Group"}
        default: {$ref: "#/components/responses/Error"}

  /v1/leases/{id}:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    get:
      operationId: getLease
      x-paddock: {scope: read, forwarded: true}
      summary: Read a lease, without starting its TTL again
      responses:
        "200": {$ref: "#/components/responses/Lease"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: releaseLease
      x-paddock: {scope: leases, forwarded: true}
      summary: Release a lease, which may have ended already
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/renew:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: renewLease
      x-paddock: {scope: leases, forwarded: true}
      summary: Start the TTL again, and optionally change it
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/RenewRequest"}}}
      responses:
        "200": {$ref: "#/components/responses/Lease"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/reset:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: resetLease
      x-paddock: {scope: leases, forwarded: true}
      summary: Swap the sandbox for a new one, or for a snapshot's
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/ResetRequest"}}}
      responses:
        "200": {$ref: "#/components/responses/Lease"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/exec:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: exec
      x-paddock: {scope: leases, forwarded: true}
      summary: Run a command to its end
      description: A repeat with the same id or Idempotency-Key joins the first run.
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ExecRequest"}}}
      responses:
        "200": {$ref: "#/components/responses/ExecResult"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/execs/{exec}:
    parameters:
      - $ref: "#/components/parameters/Lease"
      - {name: exec, in: path, required: true, schema: {type: string}}
    get:
      operationId: getExec
      x-paddock: {scope: leases, forwarded: true}
      summary: Wait for the result of an earlier command
      responses:
        "200": {$ref: "#/components/responses/ExecResult"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/sessions/{session}:
    parameters:
      - $ref: "#/components/parameters/Lease"
      - {name: session, in: path, required: true, schema: {type: string}}
    delete:
      operationId: endSession
      x-paddock: {scope: leases, forwarded: true, record: call}
      summary: End a shell session
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}

  /v1/leases/{id}/grade:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: gradeLease
      x-paddock: {scope: leases, forwarded: true}
      summary: Run a verifier on a guarded copy of the sandbox, and return the reward
      description: A repeat with the same Idempotency-Key joins the first grade.
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/GradeRequest"}}}
      responses:
        "200":
          description: The grade. A broken sandbox, a broken task and a platform fault are statuses, not errors.
          content: {application/json: {schema: {$ref: "#/components/schemas/Grade"}}}
        default: {$ref: "#/components/responses/Error"}

  /v1/leases/{id}/snapshots:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: createSnapshot
      x-paddock: {scope: leases, forwarded: true}
      summary: Save the sandbox's memory, processes and files, while the lease goes on
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/SnapshotRequest"}}}
      responses:
        "201": {$ref: "#/components/responses/Snapshot"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/fork:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: forkLease
      x-paddock: {scope: leases}
      summary: Copy the sandbox into new leases, all or none
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ForkRequest"}}}
      responses:
        "201": {$ref: "#/components/responses/Group"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/pause:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: pauseLease
      x-paddock: {scope: leases, forwarded: true}
      summary: Write the sandbox to the store, and give up its slot
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/PauseRequest"}}}
      responses:
        "200": {$ref: "#/components/responses/Lease"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/resume:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: resumeLease
      x-paddock: {scope: leases}
      summary: Give a paused lease a slot again, and acknowledge a rollback
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/ResumeRequest"}}}
      responses:
        "200": {$ref: "#/components/responses/Lease"}
        default: {$ref: "#/components/responses/Error"}

  /v1/leases/{id}/egress:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    put:
      operationId: setEgress
      x-paddock: {scope: leases, forwarded: true}
      summary: Change what the sandbox may reach, within the pool's list
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Egress"}}}
      responses:
        "200": {$ref: "#/components/responses/Lease"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: resetEgress
      x-paddock: {scope: leases, forwarded: true}
      summary: Let the sandbox reach all of the pool's list
      responses:
        "200": {$ref: "#/components/responses/Lease"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/connections:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    get:
      operationId: listConnections
      x-paddock: {scope: leases, forwarded: true}
      summary: List the sandbox's latest connections and refusals
      responses:
        "200":
          description: The records, oldest first.
          content: {application/json: {schema: {$ref: "#/components/schemas/ConnectionList"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/trajectory:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    get:
      operationId: getTrajectory
      x-paddock: {scope: read}
      summary: Read what the lease did, also after its end
      responses:
        "200":
          description: One record a line, in the format of docs/guides/debugging.md.
          content: {application/x-ndjson: {schema: {type: string, format: binary}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/annotations:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: annotateLease
      x-paddock: {scope: leases}
      summary: Add a reward or labels to the trajectory, also after the end
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Annotation"}}}
      responses:
        "204": {description: The store has it.}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/tunnels/{port}:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Port"}]
    post:
      operationId: openTunnel
      x-paddock: {scope: leases, forwarded: true, record: opaque}
      summary: Turn the connection into a TCP connection to a port in the sandbox
      description: 'Send "Connection: Upgrade" and "Upgrade: tcp", and no data before the reply.'
      responses:
        "101": {description: "Raw TCP follows, with half-close."}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/ports/{port}/{path}:
    parameters:
      - $ref: "#/components/parameters/Lease"
      - $ref: "#/components/parameters/Port"
      - {name: path, in: path, required: true, description: "Any path, slashes included, or none.", schema: {type: string}}
    get: &port
      x-paddock: {anyMethod: callPort, scope: leases, forwarded: true, once: true, record: opaque}
      summary: Call an HTTP or WebSocket server in the sandbox
      description: The header Sandbox-Authorization reaches it as Authorization.
      responses:
        default: {description: "Whatever that server replies, or an error of Paddock's if it cannot be reached."}
    head: *port
    post: *port
    put: *port
    patch: *port
    delete: *port
    options: *port

  /v1/leases/{id}/files:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Path"}]
    put:
      operationId: writeFile
      x-paddock: {scope: leases, forwarded: true, record: write}
      summary: Write a file, and make its parents
      parameters:
        - {name: mode, in: query, description: "Permissions in octal, like 755.", schema: {type: string}}
        - $ref: "#/components/parameters/User"
      requestBody: {$ref: "#/components/requestBodies/Bytes"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: readFile
      x-paddock: {scope: leases, forwarded: true, record: read}
      summary: Read a regular file
      responses:
        "200":
          description: Its bytes.
          content: {application/octet-stream: {schema: {type: string, format: binary}}}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: removeFile
      x-paddock: {scope: leases, forwarded: true, record: call}
      summary: Remove a path and all under it, if it exists
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/archive:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Path"}]
    put:
      operationId: writeArchive
      x-paddock: {scope: leases, forwarded: true, record: write}
      summary: Unpack a tar under a directory
      parameters: [{$ref: "#/components/parameters/User"}]
      requestBody: {$ref: "#/components/requestBodies/Bytes"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: readArchive
      x-paddock: {scope: leases, forwarded: true}
      summary: Read a directory's contents, or one file, as a tar
      responses:
        "200":
          description: The tar.
          content: {application/x-tar: {schema: {type: string, format: binary}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/diff:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    get:
      operationId: readDiff
      x-paddock: {scope: leases, forwarded: true}
      summary: Read the files that differ from the template, as a tar
      responses:
        "200":
          description: The tar.
          content: {application/x-tar: {schema: {type: string, format: binary}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/stat:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Path"}]
    get:
      operationId: statFile
      x-paddock: {scope: leases, forwarded: true}
      summary: Describe a path, without following a link at its end
      responses:
        "200": {$ref: "#/components/responses/FileInfo"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/directory:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Path"}]
    get:
      operationId: listDirectory
      x-paddock: {scope: leases, forwarded: true}
      summary: Describe what is in a directory, depth first and by name
      parameters:
        - {name: depth, in: query, description: How many levels to list., schema: {type: integer, minimum: 1, maximum: 256, default: 1}}
      responses:
        "200":
          description: The entries.
          content: {application/json: {schema: {$ref: "#/components/schemas/FileList"}}}
        default: {$ref: "#/components/responses/Error"}
    put:
      operationId: makeDirectory
      x-paddock: {scope: leases, forwarded: true, record: call}
      summary: Make a directory and its parents, unless it exists
      parameters: [{$ref: "#/components/parameters/User"}]
      responses:
        "200": {$ref: "#/components/responses/FileInfo"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/move:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: moveFile
      x-paddock: {scope: leases, forwarded: true, once: true, record: call}
      summary: Rename a path, and make the parents of its new name
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/MoveRequest"}}}
      responses:
        "200": {$ref: "#/components/responses/FileInfo"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/attributes:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    put:
      operationId: setAttributes
      x-paddock: {scope: leases, forwarded: true, record: call}
      summary: Set extended attributes
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/AttributesRequest"}}}
      responses:
        "200": {$ref: "#/components/responses/FileInfo"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/watches:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: startWatch
      x-paddock: {scope: leases, forwarded: true}
      summary: Begin to record the changes in a directory
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/WatchRequest"}}}
      responses:
        "201":
          description: The watch.
          content: {application/json: {schema: {$ref: "#/components/schemas/Watch"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/watches/{watch}:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Watch"}]
    delete:
      operationId: endWatch
      x-paddock: {scope: leases, forwarded: true}
      summary: End a watch, if it exists
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/watches/{watch}/events:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Watch"}]
    get:
      operationId: readWatchEvents
      x-paddock: {scope: leases, forwarded: true}
      summary: Read a watch's events, and discard earlier ones
      parameters:
        - {name: from, in: query, description: "0, or the next of an earlier reply. The default is the next of the last one, which makes the call unsafe to repeat.", schema: {type: integer, format: int64, minimum: 0}}
        - {name: wait_seconds, in: query, description: How long to wait for a first event., schema: {type: number, minimum: 0, maximum: 3600, default: 0}}
      responses:
        "200":
          description: The events.
          content: {application/json: {schema: {$ref: "#/components/schemas/FileEventList"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/account:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    get:
      operationId: getAccount
      x-paddock: {scope: leases, forwarded: true}
      summary: Look up a user of the sandbox
      parameters:
        - {name: user, in: query, description: The default is the template's user., schema: {type: string}}
      responses:
        "200":
          description: The user.
          content: {application/json: {schema: {$ref: "#/components/schemas/Account"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/usage:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    get:
      operationId: getUsage
      x-paddock: {scope: read, forwarded: true}
      summary: Read what the sandbox has used of its shape
      responses:
        "200":
          description: The usage.
          content: {application/json: {schema: {$ref: "#/components/schemas/Usage"}}}
        default: {$ref: "#/components/responses/Error"}

  /v1/leases/{id}/processes:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      operationId: startProcess
      x-paddock: {scope: leases, forwarded: true}
      summary: Start a program in the background
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ProcessRequest"}}}
      responses:
        "201": {$ref: "#/components/responses/Process"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: listProcesses
      x-paddock: {scope: leases, forwarded: true}
      summary: List the programs started in the background
      responses:
        "200":
          description: The processes.
          content: {application/json: {schema: {$ref: "#/components/schemas/ProcessList"}}}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: killProcesses
      x-paddock: {scope: leases, forwarded: true, record: call}
      summary: End every process that the lease's commands started, daemons too
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/processes/{process}:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Process"}]
    get:
      operationId: getProcess
      x-paddock: {scope: leases, forwarded: true}
      summary: Read a process
      responses:
        "200": {$ref: "#/components/responses/Process"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: killProcess
      x-paddock: {scope: leases, forwarded: true, record: call}
      summary: Kill a process and all that it started, and forget it
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/processes/{process}/output:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Process"}]
    get:
      operationId: followOutput
      x-paddock: {scope: leases, forwarded: true}
      summary: Follow a process's output to its exit
      parameters:
        - {name: stdout, in: query, description: The offset to start from., schema: {type: integer, format: int64, minimum: 0}}
        - {name: stderr, in: query, description: The offset to start from., schema: {type: integer, format: int64, minimum: 0}}
      responses:
        "200":
          description: One event a line, sent as it comes.
          content: {application/x-ndjson: {schema: {$ref: "#/components/schemas/OutputEvent"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/processes/{process}/stdin:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Process"}]
    post:
      operationId: writeStdin
      x-paddock: {scope: leases, forwarded: true, once: true, record: call}
      summary: Stream bytes to a process's stdin
      parameters:
        - {name: close, in: query, description: Close stdin after them., schema: {type: boolean}}
      requestBody: {$ref: "#/components/requestBodies/Bytes"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/processes/{process}/signal:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Process"}]
    post:
      operationId: signalProcess
      x-paddock: {scope: leases, forwarded: true, once: true, record: call}
      summary: Send a signal to a process's group
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/SignalRequest"}}}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{id}/processes/{process}/resize:
    parameters: [{$ref: "#/components/parameters/Lease"}, {$ref: "#/components/parameters/Process"}]
    post:
      operationId: resizeTerminal
      x-paddock: {scope: leases, forwarded: true, record: call}
      summary: Resize a process's terminal
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/TerminalSize"}}}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}

components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: pdk_ and 40 hex digits.}

  parameters:
    Lease: {name: id, in: path, required: true, schema: {type: string}}
    Process: {name: process, in: path, required: true, schema: {type: string}}
    Watch: {name: watch, in: path, required: true, schema: {type: string}}
    Port: {name: port, in: path, required: true, schema: {type: integer, minimum: 1, maximum: 65535}}
    Path: {name: path, in: query, required: true, description: A path in the sandbox., schema: {type: string}}
    User: {name: user, in: query, description: The owner of what is made., schema: {type: string}}
    Label:
      name: label
      in: query
      description: key=value. A lease must have all that are given.
      schema: {type: array, items: {type: string}}
    IdempotencyKey:
      name: Idempotency-Key
      in: header
      description: Makes the call safe to repeat. The same key with another body is a conflict.
      schema: {type: string, maxLength: 255}

  requestBodies:
    Bytes:
      content: {application/octet-stream: {schema: {type: string, format: binary}}}

  responses:
    Done: {description: Done.}
    Lease:
      description: The lease.
      content: {application/json: {schema: {$ref: "#/components/schemas/Lease"}}}
    Group:
      description: The group.
      content: {application/json: {schema: {$ref: "#/components/schemas/Group"}}}
    Snapshot:
      description: The snapshot.
      content: {application/json: {schema: {$ref: "#/components/schemas/Snapshot"}}}
    Volume:
      description: The volume.
      content: {application/json: {schema: {$ref: "#/components/schemas/Volume"}}}
    ExecResult:
      description: How the command ended. A command that fails is a result, not an error.
      content: {application/json: {schema: {$ref: "#/components/schemas/ExecResult"}}}
    FileInfo:
      description: The file.
      content: {application/json: {schema: {$ref: "#/components/schemas/FileInfo"}}}
    Process:
      description: The process.
      content: {application/json: {schema: {$ref: "#/components/schemas/Process"}}}
    Error:
      description: An error.
      headers:
        Retry-After: {description: "Seconds to wait, with 429 and 503.", schema: {type: integer}}
      content: {application/json: {schema: {$ref: "#/components/schemas/ErrorBody"}}}

  schemas:
    State: {type: string, enum: [running, failed, paused, ended]}
    Fault: {type: string, enum: [guest, platform], description: The side to blame.}
    Verdict:
      type: string
      enum: [sound, guest, platform]
      description: Whether the outcome can become a reward. Grade a sound one, score the guest's fault 0, and retry the platform's.
    Strings: {type: object, additionalProperties: {type: string}}
    Disturbed:
      type: array
      description: Faults of the platform that the guest could have noticed.
      items: {type: string}
    TTL: {type: number, minimum: 0.001, maximum: 604800, description: "Seconds without a call before the lease ends; 600 for a new lease."}

    LeaseRequest:
      type: object
      additionalProperties: false
      properties:
        pool: &pool {type: string, default: default}
        needs: {$ref: "#/components/schemas/PoolNeeds"}
        template: &template {type: string, description: "A name, or name@digest. The default is the pool's."}
        image: &image {type: string, description: "A reference to a registry, in place of template. Its first use builds it."}
        ttl_seconds: {$ref: "#/components/schemas/TTL"}
        wait_seconds: &wait {type: number, minimum: 0, maximum: 3600, default: 60, description: How long to wait for an image and a free slot.}
        env: {$ref: "#/components/schemas/Strings"}
        labels: {$ref: "#/components/schemas/Strings"}
        egress: {$ref: "#/components/schemas/Egress"}
        snapshot: &snapshot
          type: string
          maxLength: 128
          description: "An id or a name, in place of template. Its pool, env and volumes are the defaults."
        volumes: {$ref: "#/components/schemas/VolumeMounts"}
        standby_after_seconds: &standby
          type: number
          minimum: 0
          maximum: 604800
          description: "Seconds without a call before the sandbox sleeps, background processes and all."
        on_expiry: &onExpiry {type: string, enum: [end, pause], default: end, description: What the TTL running out does.}
        checkpoint: &checkpoint {type: boolean, description: "Save the sandbox after each command, so that the lease can outlive its node."}
        fixed_ttl: &fixedTTL {type: boolean, description: "The TTL runs during calls, and only a renewal starts it again."}
    GroupRequest:
      type: object
      additionalProperties: false
      required: [count]
      properties:
        count: {type: integer, minimum: 1, maximum: 1024}
        pool: *pool
        needs: {$ref: "#/components/schemas/PoolNeeds"}
        template: *template
        image: *image
        ttl_seconds: {$ref: "#/components/schemas/TTL"}
        wait_seconds: *wait
        env: {$ref: "#/components/schemas/Strings"}
        labels: {$ref: "#/components/schemas/Strings"}
        egress: {$ref: "#/components/schemas/Egress"}
        snapshot: *snapshot
        volumes: {$ref: "#/components/schemas/VolumeMounts"}
        standby_after_seconds: *standby
        on_expiry: *onExpiry
        checkpoint: *checkpoint
        fixed_ttl: *fixedTTL
    RenewRequest:
      type: object
      additionalProperties: false
      properties:
        ttl_seconds: {$ref: "#/components/schemas/TTL"}
    ResetRequest:
      type: object
      additionalProperties: false
      properties:
        snapshot: {type: string, maxLength: 128, description: An id or a name. The default is what the lease started from.}
    Lease:
      type: object
      required: [id, pool, template, template_digest, node, labels, created_at, state, step, disturbed, verdict]
      properties:
        id: {type: string, pattern: "^[a-z0-9]+$"}
        pool: {type: string}
        template: {type: string}
        template_digest: {type: string}
        node: {type: string, description: Nomad's name for the node.}
        labels: {$ref: "#/components/schemas/Strings"}
        created_at: {type: string, format: date-time}
        expires_at: {type: string, format: date-time, description: Left out while the lease is paused with no limit.}
        state: {$ref: "#/components/schemas/State"}
        reason:
          type: string
          enum: [oom, guest_died, runtime_crashed, released, expired, node_lost, drained]
          description: A lease that is `paused` as `drained` lost its slot to Nomad, and its next call resumes it.
        fault: {$ref: "#/components/schemas/Fault"}
        egress: {$ref: "#/components/schemas/Egress"}
        detail: {type: string, description: "The reason, for a person."}
        snapshot: {type: string, description: "The snapshot that the lease started from, if the request named one."}
        volumes: {$ref: "#/components/schemas/VolumeMounts"}
        standby: {type: boolean, description: The sandbox sleeps with its background processes.}
        step: {type: integer, minimum: 0, description: "Counts the commands that have finished, and the resets."}
        rolled_back: {$ref: "#/components/schemas/Rollback"}
        verdict: {$ref: "#/components/schemas/Verdict"}
        disturbed: {$ref: "#/components/schemas/Disturbed"}
    Rollback:
      type: object
      description: Present from the loss of the lease's node until a resume.
      required: [step]
      properties:
        step: {type: integer, minimum: 0, description: The last step that the checkpoint has. All that was done after it is lost.}
    Group:
      type: object
      required: [id, leases]
      properties:
        id: {type: string}
        leases: {type: array, items: {$ref: "#/components/schemas/Lease"}}
    LeaseList:
      type: object
      required: [leases, next]
      properties:
        leases: {type: array, items: {$ref: "#/components/schemas/Lease"}}
        next: {type: string, description: Empty on the last page.}
    Pool:
      type: object
      required: [name, tenant, runtime, template, slots, warm, leased, waiting]
      properties:
        name: {type: string}
        tenant: {type: string, description: The name of its job's Nomad namespace.}
        runtime: {type: string}
        template: {type: string, description: What idle slots keep warm.}
        slots: {type: integer}
        warm: {type: integer, description: Free slots with a sandbox ready.}
        leased: {type: integer}
        waiting: {type: integer, description: Requests queued at the allocator that answered.}
        shape: {$ref: "#/components/schemas/Shape"}
        node_class: {type: string, description: Left out unless all of its nodes have the same one.}
        gpus: {type: integer, description: For each sandbox.}
        scaling: {$ref: "#/components/schemas/PoolScaling"}
    PoolScaling:
      type: object
      required: [min, max, desired]
      properties:
        min: {type: integer}
        max: {type: integer}
        desired: {type: integer, description: The size that Nomad was last asked for.}
        blocked: {type: string, description: Why the pool cannot be brought to the size that it should have.}
    PoolNeeds:
      type: object
      description: In place of pool, any pool that has these. Numbers are the least that will do.
      additionalProperties: false
      properties:
        runtime: {type: string}
        vcpus: {type: integer, minimum: 0}
        memory_mb: {type: integer, minimum: 0}
        disk_mb: {type: integer, minimum: 0}
        node_class: {type: string, description: "Pools on nodes of class gpu are used only if this or gpus asks for them."}
        gpus: {type: integer, minimum: 0}
    PoolList:
      type: object
      required: [pools]
      properties:
        pools: {type: array, items: {$ref: "#/components/schemas/Pool"}}
    UsageReport:
      type: object
      required: [since, until, rows]
      properties:
        since: {type: string, format: date-time}
        until: {type: string, format: date-time}
        rows: {type: array, items: {$ref: "#/components/schemas/UsageRow"}}
    UsageRow:
      type: object
      required: [group, used]
      properties:
        group: {$ref: "#/components/schemas/Strings"}
        unleased: {type: boolean, description: The row is of slots with no lease. Only sums by lease or by label keep those apart.}
        used: {$ref: "#/components/schemas/Consumption"}
    Consumption:
      type: object
      required: [leases, resets, slot_seconds, standby_seconds, unleased_seconds, cpu_seconds, memory_gib_seconds, standby_gib_seconds]
      properties:
        leases: {type: integer}
        resets: {type: integer}
        slot_seconds: {type: number}
        standby_seconds: {type: number, description: The part of slot_seconds in which no sandbox ran.}
        unleased_seconds: {type: number}
        cpu_seconds: {type: number}
        memory_gib_seconds: {type: number}
        standby_gib_seconds: {type: number, description: The part of memory_gib_seconds in standby.}
    Node:
      type: object
      required: [name, up, pools]
      properties:
        name: {type: string}
        node_class: {type: string}
        up: {type: boolean, description: "Whether this allocator hears from it. If not, the counts are the last that it heard."}
        pools: {type: array, items: {$ref: "#/components/schemas/NodePool"}}
    NodePool:
      type: object
      required: [name, slots, warm, leased]
      properties:
        name: {type: string}
        slots: {type: integer}
        warm: {type: integer}
        leased: {type: integer}
    NodeList:
      type: object
      required: [nodes]
      properties:
        nodes: {type: array, items: {$ref: "#/components/schemas/Node"}}
    Activity:
      type: object
      required: [tenant, since, until, step_seconds, operations]
      properties:
        tenant: {type: string}
        since: {type: string, format: date-time}
        until: {type: string, format: date-time, description: "The end of the last step, which is not over."}
        step_seconds: {type: integer}
        operations: {type: array, description: Those that were called in the window., items: {$ref: "#/components/schemas/Operation"}}
    Operation:
      type: object
      required: [name, total, steps]
      properties:
        name: {type: string, description: "lease, exec, process, reset, snapshot or fork."}
        total: {$ref: "#/components/schemas/Tally"}
        steps: {type: array, description: "The steps in which a call ended, oldest first.", items: {$ref: "#/components/schemas/Tally"}}
    Tally:
      type: object
      required: [at, calls, errors, p50_ms, p95_ms]
      properties:
        at: {type: string, format: date-time, description: When its time began.}
        calls: {type: integer}
        errors: {type: integer, description: Calls that were answered with an error. A command that fails is none.}
        p50_ms: {type: number, description: "Of the calls that succeeded, to within 5%; 0 if none did."}
        p95_ms: {type: number}

    SnapshotRequest:
      type: object
      additionalProperties: false
      properties:
        name: {type: string, maxLength: 128}
        ttl_seconds: {type: number, minimum: 0.001, maximum: 315360000, description: "How long it is kept: by default for ever with a name, and a day without."}
        async: {type: boolean, description: Reply before it is durable.}
    Snapshot:
      type: object
      required: [id, lease, pool, template, template_digest, created_at, expires_at, durable, bytes, egress, needs]
      properties:
        id: {type: string, pattern: "^[a-z0-9]+$"}
        name: {type: string}
        lease: {type: string, description: The lease that it was taken of.}
        parent: {type: string, description: The snapshot that its sandbox last came from or was saved as. It may have been deleted.}
        pool: {type: string}
        template: {type: string}
        template_digest: {type: string}
        created_at: {type: string, format: date-time}
        expires_at: {type: string, format: date-time, nullable: true, description: Null if it is kept until it is deleted.}
        durable: {type: boolean, description: "The store has it. Until then it is on one node, and is lost with that node."}
        bytes: {type: integer, format: int64, description: Before compression and deduplication. 0 until it is durable.}
        egress: {$ref: "#/components/schemas/Egress"}
        volumes: {$ref: "#/components/schemas/VolumeMounts"}
        needs: {$ref: "#/components/schemas/Needs"}
    Needs:
      type: object
      description: What a slot must have to restore a snapshot.
      required: [shape, build]
      properties:
        shape: {$ref: "#/components/schemas/Shape"}
        build: {type: string, description: "Stands for the runtime's binary, the agent's version and the CPU's features."}
    Shape:
      type: object
      required: [runtime, vcpus, memory_mb, disk_mb, max_processes]
      properties:
        runtime: {type: string}
        vcpus: {type: integer}
        memory_mb: {type: integer}
        disk_mb: {type: integer}
        max_processes: {type: integer}
    SnapshotList:
      type: object
      required: [snapshots, next]
      properties:
        snapshots: {type: array, items: {$ref: "#/components/schemas/Snapshot"}}
        next: {type: string, description: Empty on the last page.}
    ForkRequest:
      type: object
      description: ttl_seconds and labels replace the parent's.
      additionalProperties: false
      required: [count]
      properties:
        count: {type: integer, minimum: 1, maximum: 100}
        wait_seconds: &waitForSlots {type: number, minimum: 0, maximum: 3600, default: 60, description: How long to wait for free slots.}
        ttl_seconds: {$ref: "#/components/schemas/TTL"}
        labels: {$ref: "#/components/schemas/Strings"}
        drop_connections: {type: boolean, description: "The copies are expected to lose the parent's connections, and are not marked for it."}
    PauseRequest:
      type: object
      additionalProperties: false
      properties:
        ttl_seconds: {type: number, minimum: 0.001, maximum: 315360000, description: Ends the lease if it stays paused so long. By default there is no limit.}
    ResumeRequest:
      type: object
      additionalProperties: false
      properties:
        pool: {type: string, description: Another pool of the same shape.}
        wait_seconds: *waitForSlots

    VolumeRequest:
      type: object
      additionalProperties: false
      required: [name]
      properties:
        name: {type: string, minLength: 1, maxLength: 128}
    Volume:
      type: object
      required: [name, created_at, dir]
      properties:
        name: {type: string}
        created_at: {type: string, format: date-time}
        dir: {type: string, description: "Where its files are, below the volume_dir of the nodes that have it."}
    VolumeList:
      type: object
      required: [volumes]
      properties:
        volumes: {type: array, items: {$ref: "#/components/schemas/Volume"}}
    VolumeMount:
      type: object
      description: A volume has one writer, or any number of readers. A writer makes the volume if it does not exist.
      additionalProperties: false
      required: [name, path]
      properties:
        name: {type: string, minLength: 1, maxLength: 128}
        path: {type: string, description: An absolute path in the sandbox.}
        read_only: {type: boolean}
    VolumeMounts: {type: array, maxItems: 8, items: {$ref: "#/components/schemas/VolumeMount"}}

    ExecRequest:
      type: object
      description: Exactly one of command and argv is required.
      additionalProperties: false
      properties:
        id: &id {type: string, maxLength: 128, description: Names the run within its lease.}
        command: &command {type: string, description: A script for the template's shell.}
        argv: &argv {type: array, items: {type: string}}
        cwd: {type: string}
        env: {$ref: "#/components/schemas/Strings"}
        user: {type: string}
        merge_stderr: {type: boolean}
        session: {type: string, maxLength: 128, description: Names a shell that keeps its directory and variables. It needs command.}
        stdin: {type: string}
        timeout_seconds: {type: number, minimum: 0.001, maximum: 86400, default: 600}
        max_output_bytes:
          type: integer
          minimum: 0
          maximum: 16777216
          default: 1048576
          description: For each stream. The start and the end are kept.
        encoding: {type: string, enum: [text, base64], default: text, description: "Of stdin, stdout and stderr."}
        grading: {type: boolean, description: "The command decides a reward, and gets the CPU before all other work on the node."}
    ExecResult:
      type: object
      required: [id, exit_code, signal, stdout, stderr, timed_out, oom_killed, truncated, duration_ms, cpu_ms, cpu_wait_ms, disturbed, verdict, step]
      properties:
        id: {type: string}
        exit_code: {type: integer, nullable: true, description: Null after a timeout; 128 plus the signal after a signal.}
        signal: {type: integer, nullable: true}
        stdout: {type: string}
        stderr: {type: string}
        timed_out: {type: boolean}
        oom_killed: {type: boolean}
        truncated: {type: boolean}
        duration_ms: {type: integer, format: int64}
        cpu_ms: {type: integer, format: int64}
        cpu_wait_ms:
          type: integer
          format: int64
          description: How long other work on the node kept the sandbox from the CPU. The timeout does not count it.
        verdict: {$ref: "#/components/schemas/Verdict"}
        oom_victims:
          type: array
          items: {type: string}
          description: The processes outside this command that were killed for the sandbox's memory since the last result.
        session_ended: {type: boolean, description: "The session's shell did not outlive the command, or had died since the one before. A new shell takes its place."}
        disturbed: {$ref: "#/components/schemas/Disturbed"}
        step: {type: integer, minimum: 0, description: The command's number among the steps of its lease.}
        encoding: {type: string, enum: [text, base64], description: "Of stdout and stderr, if the request named one."}

    GradeRequest:
      type: object
      description: Exactly one of verify and run is required.
      additionalProperties: false
      properties:
        cwd: {type: string, description: "Where the verifier runs, and where relative paths start."}
        files:
          allOf: [{$ref: "#/components/schemas/Strings"}]
          description: What the task wrote before the steps, by path. A grade does not write them into the episode.
        verify: {type: string, description: The shell command that grades.}
        run: {type: string, description: A shell command that is run once for each case.}
        cases: {type: array, maxItems: 10000, items: {$ref: "#/components/schemas/Case"}}
        verify_files:
          allOf: [{$ref: "#/components/schemas/Strings"}]
          description: "The hidden tests, by path. A file that starts with #! is executable."
        verify_archives: {type: array, items: {$ref: "#/components/schemas/Archive"}}
        verify_user: {type: string}
        verify_env: {$ref: "#/components/schemas/Strings"}
        verify_egress: {$ref: "#/components/schemas/Egress"}
        verify_timeout_seconds: {type: number, minimum: 0.001, maximum: 86400, default: 600}
        keep_processes: {type: boolean, description: The episode's processes run beside the verifier.}
        reward_range: {type: array, minItems: 2, maxItems: 2, items: {type: number}, default: [-1, 1]}
        reward_key: {type: string, description: 'The member of reward.json that is the reward. The default is "reward", or else the only one.'}
        require_reward_file: {type: boolean, description: The exit code 0 earns nothing by itself.}
        may_change:
          type: array
          maxItems: 100000
          items: {type: string}
          description: The files and directories among the verifier's tools that an honest solution changes. "/" trusts the episode wholly.
        in_place:
          type: boolean
          description: Grade in the lease's own sandbox, which then has the hidden tests. No step may follow before a reset.
    Case:
      type: object
      additionalProperties: false
      properties:
        stdin: {type: string}
        stdout: {type: string, description: "Required. It never enters a sandbox. White space at the end of a line, or of the whole, does not count."}
        timeout_seconds: {type: number, minimum: 0.001, maximum: 86400, description: "The default is verify_timeout_seconds if that is given, and otherwise 10."}
    Archive:
      type: object
      description: A directory of hidden tests. Root owns its files.
      additionalProperties: false
      required: [path, tar_gz]
      properties:
        path: {type: string}
        tar_gz: {type: string, format: byte}
    Grade:
      type: object
      required: [status, reward, error, verify, set_aside]
      properties:
        status:
          type: string
          enum: [ok, verify_timeout, sandbox_broken, invalid_reward, reward_out_of_range, tests_not_run, tampered, invalid_task, platform_fault]
        reward: {type: number, nullable: true, description: "The verifier's with ok, null with invalid_task and platform_fault, and otherwise 0."}
        rewards: {type: object, additionalProperties: {type: number}, description: Every number in reward.json.}
        error: {type: string, nullable: true, description: Explains any status but ok.}
        verify: {nullable: true, allOf: [{$ref: "#/components/schemas/ExecResult"}]}
        cases: {type: array, items: {$ref: "#/components/schemas/CaseResult"}}
        logs:
          allOf: [{$ref: "#/components/schemas/Strings"}]
          description: The small files of /logs/verifier as text, by their paths from there.
        set_aside: {type: array, items: {type: string}, description: The paths at which the verifier was not shown the episode's changes.}
    CaseResult:
      type: object
      required: [passed, exit_code, timed_out, stdout, stderr, duration_ms]
      properties:
        passed: {type: boolean, description: "The program exited with 0 in time, and wrote what was expected."}
        exit_code: {type: integer, nullable: true}
        timed_out: {type: boolean}
        stdout: {type: string, description: The first KiB.}
        stderr: {type: string, description: The first KiB.}
        duration_ms: {type: integer, format: int64}

    ProcessRequest:
      type: object
      description: Exactly one of command and argv is required.
      additionalProperties: false
      properties:
        id: *id
        command: *command
        argv: *argv
        cwd: {type: string}
        env: {$ref: "#/components/schemas/Strings"}
        user: {type: string}
        merge_stderr: {type: boolean}
        open_stdin: {type: boolean, description: "Without this or a tty, the process reads end of input."}
        tty: {$ref: "#/components/schemas/TerminalSize"}
        backpressure: {type: boolean, description: "Make the process wait for a reader, so that no output is dropped."}
        transient:
          type: boolean
          description: >-
            Backpressure until the last reader leaves, and again while there is one. Once the process has exited
            and was read, later commands make the sandbox forget it.
        timeout_seconds: {type: number, minimum: 0.001, maximum: 604800, description: When to kill it and all that it started.}
        login: {type: boolean, description: "Set LOGNAME, and start in the user's home unless cwd or the template names a directory."}
        note: {type: string, description: "Up to 4,096 bytes that the process shows."}
    TerminalSize:
      type: object
      additionalProperties: false
      required: [rows, cols]
      properties:
        rows: {type: integer, minimum: 1, maximum: 65535}
        cols: {type: integer, minimum: 1, maximum: 65535}
    SignalRequest:
      type: object
      additionalProperties: false
      required: [signal]
      properties:
        signal: {type: string, example: SIGINT}
    Process:
      type: object
      required: [id, pid, argv, exit]
      properties:
        id: {type: string}
        pid: {type: integer}
        argv: {type: array, items: {type: string}}
        exit:
          description: Null while the process runs.
          type: object
          nullable: true
          allOf: [{$ref: "#/components/schemas/ProcessExit"}]
        note: {type: string}
        stdout_bytes: {type: integer, format: int64, description: The offset of its next output. Left out if 0.}
        stderr_bytes: {type: integer, format: int64, description: The offset of its next output. Left out if 0.}
    ProcessExit:
      type: object
      required: [exit_code, signal, oom_killed, verdict]
      properties:
        disturbed: {$ref: "#/components/schemas/Disturbed"}
        verdict: {$ref: "#/components/schemas/Verdict"}
        exit_code: {type: integer}
        signal: {type: integer, nullable: true}
        oom_killed: {type: boolean}
        timed_out: {type: boolean}
    FileType: {type: string, enum: [file, directory, symlink, other]}
    FileInfo:
      type: object
      description: Bytes of a name that are not UTF-8 become U+FFFD.
      required: [path, type, size, mode, user, group, modified_at]
      properties:
        path: {type: string, description: Absolute.}
        type: {$ref: "#/components/schemas/FileType"}
        size: {type: integer, format: int64}
        mode: {type: integer, description: The permission bits.}
        user: {type: string, description: "A name, or a number that has none."}
        group: {type: string}
        modified_at: {type: string, format: date-time}
        target: {type: string, description: Where a symbolic link leads in the end.}
        target_type: {$ref: "#/components/schemas/FileType"}
        target_mode: {type: integer}
        attributes: {$ref: "#/components/schemas/Strings"}
    FileList:
      type: object
      required: [entries]
      properties:
        entries: {type: array, items: {$ref: "#/components/schemas/FileInfo"}}
    MoveRequest:
      type: object
      additionalProperties: false
      required: [from, to]
      properties:
        from: {type: string}
        to: {type: string}
        user: {type: string, description: The owner of the parents that are made.}
    AttributesRequest:
      type: object
      description: Names start with "user.". Attributes that are not named stay as they are.
      additionalProperties: false
      required: [path, attributes]
      properties:
        path: {type: string}
        attributes: {$ref: "#/components/schemas/Strings"}
    WatchRequest:
      type: object
      additionalProperties: false
      required: [path]
      properties:
        path: {type: string}
        recursive: {type: boolean}
    Watch:
      type: object
      required: [id]
      properties:
        id: {type: string}
    FileEvent:
      type: object
      required: [change, path]
      properties:
        change:
          type: string
          description: A rename is rename for the old name and create for the new one. overflow stands for events that were lost.
          enum: [create, write, remove, rename, chmod, overflow]
        path: {type: string, description: Relative to the watched directory.}
    FileEventList:
      type: object
      required: [events, next]
      properties:
        events: {type: array, items: {$ref: "#/components/schemas/FileEvent"}}
        next: {type: integer, format: int64}
    Account:
      type: object
      required: [name, uid, gid, home, workdir]
      properties:
        name: {type: string}
        uid: {type: integer}
        gid: {type: integer}
        home: {type: string}
        workdir: {type: string, description: "The template's, or else home."}
    Usage:
      type: object
      description: The host counts the CPU time, and the guest its memory and disk.
      required: [vcpus, cpu_ms, memory_bytes, memory_limit_bytes, disk_bytes, disk_limit_bytes]
      properties:
        vcpus: {type: integer}
        cpu_ms: {type: integer, format: int64}
        memory_bytes: {type: integer, format: int64}
        memory_limit_bytes: {type: integer, format: int64}
        disk_bytes: {type: integer, format: int64}
        disk_limit_bytes: {type: integer, format: int64}
    ProcessList:
      type: object
      required: [processes]
      properties:
        processes: {type: array, items: {$ref: "#/components/schemas/Process"}}
    OutputEvent:
      type: object
      description: The last event has exit or error.
      required: [offset]
      properties:
        stream: {type: string, enum: [stdout, stderr]}
        offset: {type: integer, format: int64, description: Where data starts in its stream. A gap means that output was dropped.}
        data: {type: string, format: byte}
        exit: {$ref: "#/components/schemas/ProcessExit"}
        error: {$ref: "#/components/schemas/Error"}

    Egress:
      type: object
      additionalProperties: false
      required: [allow]
      properties:
        allow:
          type: array
          description: Host names, *.wildcards, addresses and CIDRs, each with an optional port. [] is no network.
          items: {type: string}
    Connection:
      type: object
      required: [lease, host, port, verdict, bytes_sent, bytes_received, started_at, ended_at]
      properties:
        lease: {type: string}
        host: {type: string}
        port: {type: integer, description: 0 for a lookup.}
        address: {type: string, description: What host resolved to.}
        verdict: {type: string, enum: [allowed, refused, failed, cut]}
        reason: {type: string}
        bytes_sent: {type: integer, format: int64}
        bytes_received: {type: integer, format: int64}
        started_at: {type: string, format: date-time}
        ended_at: {type: string, format: date-time}
        secrets: {type: array, items: {type: string}, description: The secrets that were put into its requests.}
        omitted: {type: integer, description: Refusals before this one that came too fast to get a record each.}
    Annotation:
      type: object
      additionalProperties: false
      properties:
        reward: {type: number}
        labels: {$ref: "#/components/schemas/Strings"}
    ConnectionList:
      type: object
      required: [connections, truncated]
      properties:
        connections: {type: array, items: {$ref: "#/components/schemas/Connection"}}
        truncated: {type: boolean, description: Older records have been dropped.}

    Digest: {type: string, pattern: "^sha256:[0-9a-f]{64}$"}
    Words: {type: array, items: {type: string}}
    Layer:
      type: object
      required: [digest, size]
      properties:
        digest: {$ref: "#/components/schemas/Digest"}
        size: {type: integer, format: int64, description: Uncompressed bytes.}
    ImageConfig:
      type: object
      description: The fields mean what they mean in a Dockerfile. Each of env is NAME=value.
      additionalProperties: false
      properties:
        env: {$ref: "#/components/schemas/Words"}
        user: {type: string}
        workdir: {type: string}
        shell: {$ref: "#/components/schemas/Words"}
        entrypoint: {$ref: "#/components/schemas/Words"}
        cmd: {$ref: "#/components/schemas/Words"}
    Upload:
      type: object
      additionalProperties: false
      required: [layers]
      properties:
        layers: {type: array, minItems: 1, maxItems: 256, description: Lowest first., items: {$ref: "#/components/schemas/Digest"}}
        config: {$ref: "#/components/schemas/ImageConfig"}
    Dockerfile:
      type: object
      additionalProperties: false
      required: [text]
      properties:
        text: {type: string}
        context: {type: string, description: "The digest of an uploaded tar of the files for COPY and ADD, with .dockerignore applied."}
        args: {$ref: "#/components/schemas/Strings"}
        target: {type: string, description: The stage to build. The default is the last.}
    TemplateRequest:
      type: object
      description: Exactly one of image, upload, dockerfile and from is required. The other fields override what that says.
      additionalProperties: false
      required: [name]
      properties:
        name: {type: string}
        image: {type: string, description: A reference to a registry.}
        upload: {$ref: "#/components/schemas/Upload"}
        dockerfile: {$ref: "#/components/schemas/Dockerfile"}
        from: {type: string, description: "A template's name, or name@digest."}
        env: {$ref: "#/components/schemas/Strings"}
        user: {type: string}
        workdir: {type: string}
        shell: {$ref: "#/components/schemas/Words"}
        setup: {type: array, maxItems: 128, items: {type: string}, description: "Commands that run in order, each like a RUN."}
        start: {type: string, description: A command that is left running in every sandbox.}
        ready: {type: string, description: A command that succeeds once the sandbox can be used.}
        ready_timeout_seconds: {type: integer, minimum: 0, maximum: 3600, default: 60}
        no_cache: {type: boolean, description: "Run every step again, and read a registry's layers again."}
    Template:
      type: object
      required: [name, digest, size, source, built_at]
      properties:
        name: {type: string}
        digest: {$ref: "#/components/schemas/Digest"}
        size: {type: integer, format: int64, description: Uncompressed bytes of all layers.}
        source: {type: string, description: "Where it came from, for a person."}
        built_at: {type: string, format: date-time}
        request_digest: {type: string, description: The same for requests that differ only in name and no_cache.}
        layers: {type: array, items: {$ref: "#/components/schemas/Layer"}}
        config: {$ref: "#/components/schemas/ImageConfig"}
        start: {type: string}
        ready: {type: string}
        ready_timeout_seconds: {type: integer}
    TemplateList:
      type: object
      required: [templates, next]
      properties:
        templates: {type: array, items: {$ref: "#/components/schemas/Template"}}
        next: {type: string, description: Empty on the last page.}
    BuildEvent:
      type: object
      description: An event with no field shows that the build is alive.
      properties:
        log: {type: string, description: "The next piece of the log, which need not end a line."}
        template: {$ref: "#/components/schemas/Template"}
        error: {$ref: "#/components/schemas/Error"}
    PrefetchRequest:
      type: object
      description: Up to 1000 templates and images in all.
      additionalProperties: false
      properties:
        pool: *pool
        templates: {$ref: "#/components/schemas/Words"}
        images: {$ref: "#/components/schemas/Words"}
    Prefetched:
      type: object
      required: [fetching, building, unknown]
      properties:
        fetching: {$ref: "#/components/schemas/Words"}
        building: {$ref: "#/components/schemas/Words"}
        unknown: {$ref: "#/components/schemas/Words"}
    Collected:
      type: object
      required: [blobs, bytes, temporaries, referenced]
      properties:
        blobs: {type: integer}
        bytes: {type: integer, format: int64}
        temporaries: {type: integer, description: Remains of writes that never finished.}
        referenced: {type: integer, description: The blobs that something still needs.}

    Quota:
      type: object
      description: A limit that is left out does not apply.
      additionalProperties: false
      properties:
        leases: {type: integer, format: int64, minimum: 0, description: Held at once.}
        storage_bytes: {type: integer, format: int64, minimum: 0, description: Of layers and snapshots.}
        volumes: {type: integer, format: int64, minimum: 0}
    Used:
      type: object
      required: [leases, storage_bytes, volumes]
      properties:
        leases: {type: integer, format: int64}
        storage_bytes: {type: integer, format: int64}
        volumes: {type: integer, format: int64}
    Tenant:
      type: object
      required: [name, quota]
      properties:
        name: {type: string}
        quota: {$ref: "#/components/schemas/Quota"}
        used: {$ref: "#/components/schemas/Used"}
    TenantList:
      type: object
      required: [tenants]
      properties:
        tenants: {type: array, items: {$ref: "#/components/schemas/Tenant"}}
    TenantRequest:
      type: object
      additionalProperties: false
      properties:
        quota: {$ref: "#/components/schemas/Quota"}
    ShareRequest:
      type: object
      additionalProperties: false
      required: [template]
      properties:
        template: {type: string, description: A name or name@digest.}
    Scope:
      type: string
      description: Every token has read. The routes for all tenants and tokens, and for collection, need admin.
      enum: [read, leases, templates, admin]
    Token:
      type: object
      required: [id, tenant, scopes, created_at, expires_at]
      properties:
        id: {type: string}
        tenant: {type: string}
        name: {type: string}
        scopes: {type: array, items: {$ref: "#/components/schemas/Scope"}}
        created_at: {type: string, format: date-time}
        expires_at: {type: string, format: date-time, nullable: true}
        secret: {type: string, description: What a caller sends.}
    TokenList:
      type: object
      required: [tokens]
      properties:
        tokens: {type: array, items: {$ref: "#/components/schemas/Token"}}
    TokenRequest:
      type: object
      additionalProperties: false
      required: [tenant]
      properties:
        tenant: {type: string}
        name: {type: string, description: What it is for.}
        scopes: {type: array, minItems: 1, items: {$ref: "#/components/schemas/Scope"}, description: By default leases and templates.}
        ttl_seconds: {type: number, minimum: 0, exclusiveMinimum: true, description: By default it never expires.}

    Error:
      type: object
      required: [code, message, retryable]
      properties:
        code:
          type: string
          enum: [invalid, unauthorized, forbidden, not_found, sandbox_failed, rolled_back, conflict, lease_ended,
                 too_large, template_failed, unsatisfiable, no_capacity, quota, template_building, unavailable]
        message: {type: string}
        retryable: {type: boolean}
        fault: {$ref: "#/components/schemas/Fault"}
        step: {type: integer, minimum: 0, description: "With rolled_back, the last step that the checkpoint has."}
    ErrorBody:
      type: object
      required: [error]
      properties:
        error: {$ref: "#/components/schemas/Error"}
