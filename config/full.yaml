# Every setting, with its default where it has one. Flags override this file.
# It is reloaded when it changes and on SIGHUP; listen, admin.listen, workers, stateDir and log.format need a new process.
apiVersion: evenkeel/v1

# Where clients connect. Required.
listen: 0.0.0.0:8443

admin:
  # /metrics, /livez and /readyz, in plain HTTP with no authentication.
  # Open it to the network for Prometheus or a load balancer's health check.
  listen: 127.0.0.1:9643
  # The status page, drain and undrain show user names or change state, and answer only to this host.
  # Anyone in a range that is listed here, such as 10.0.9.0/24, can use them too.
  trustedSources: []

# Connections from other addresses are closed before the TLS handshake. By default anyone may connect.
access:
  # allowedSources: [10.0.0.0/8]
  deniedSources: []

# Where drains and blocks are kept through a restart. By default they are not; the unit and the static Pod pass --state-dir.
# stateDir: /run/evenkeel

# Threads that serve clients. Each has its own backend connections.
# The default is one for each core, at most 4.
workers: 2

# To serve several clusters, list them here or keep a file for each in a folder. A cluster takes the keys below, whose
# values here become its defaults. Key files are the exception: each cluster names its own.
# clusters:
#   - name: blue
#     # Its clients are those that send one of these TLS names, dial this address, or with `default` send no name.
#     serverNames: [blue.example, "*.blue.example"]
#     listen: 10.0.1.10:443
#     default: false
#     pki: {dir: /etc/evenkeel/blue}
#     backends: [10.0.1.1:6443, 10.0.1.2:6443]
# clustersDir: /etc/evenkeel/clusters

pki:
  # A folder in kubeadm's layout. The files below default to their usual names in it.
  # A relative path is relative to this file.
  dir: /etc/kubernetes/pki
  # Wait for the files, so that the gateway can start before `kubeadm init` has made them.
  wait: false
  # What clients see. It has to carry the name or address that they dial.
  servingCert: /etc/kubernetes/pki/apiserver.crt
  servingKey: /etc/kubernetes/pki/apiserver.key
  # The same bundle as the apiservers' --client-ca-file. Whoever has a certificate from it is the user it names.
  clientCA: /etc/kubernetes/pki/ca.crt
  # What the apiservers' serving certificates come from.
  backendCA: /etc/kubernetes/pki/ca.crt
  # From the apiservers' --requestheader-client-ca-file. This key can act as any user.
  frontProxyCert: /etc/kubernetes/pki/front-proxy-client.crt
  frontProxyKey: /etc/kubernetes/pki/front-proxy-client.key
  # In impersonate mode, a certificate or else a token takes the place of the front-proxy pair.
  # backendCert: impersonator.crt
  # backendKey: impersonator.key
  # backendTokenFile: token

# Clients see only the gateway's handshake, so give it the values of the apiservers' --tls-* flags.
tls:
  # VersionTLS12 or VersionTLS13.
  minVersion: VersionTLS12
  # What TLS 1.2 may use, by the names in Go. With none listed, it may use every suite that the gateway has.
  cipherSuites: []
  # Further certificates, for clients that ask for one of their names, or of the names after the colon.
  # sniCertKeys:
  #   - "/etc/ssl/api.crt,/etc/ssl/api.key:api.example,*.api.example"

# The apiservers. Required. Without a scheme the port defaults to 6443.
backends:
  - https://10.0.0.1:6443
  - 10.0.0.2
  - url: "[fd00::3]:6443"
    # Overrides serverName for this backend.
    serverName: master-3
    # For an apiserver that has a front-proxy CA of its own, as in k0s and MicroK8s.
    # frontProxyCert: master-3/front-proxy-client.crt
    # frontProxyKey: master-3/front-proxy-client.key

# The name that a backend's certificate has to carry. An address is a poor choice: a kubelet's
# certificate can come from the same CA and carry one.
serverName: kubernetes.default.svc

# Backends can also be discovered, by one of the first two. The list above is then the way to boot.
discovery:
  # dns: masters.example:6443
  # endpointSlices: default/kubernetes
  interval: 5s

# These two need `kubectl apply -f deploy/rbac.yaml`.
replicas:
  # Send clients away when this gateway has more than its share of the cluster's load.
  balance: false
  # List this gateway as an endpoint of the kubernetes Service, so that pods use it too.
  publishEndpoints: false
  # advertiseAddress: 10.0.0.11
  # Share blocks, drains and reports with the other gateways, once deploy/rbac.yaml is applied.
  share: true

proxyProtocol:
  # Balancers in these ranges have to send a PROXY header, and nobody else may.
  trustedSources: []

# There are none by default. The first that matches applies.
rules:
  - name: heavy-lists
    # A request has to fit every list. * is any text, and ! in front excludes.
    match:
      verbs: [list]
      apiGroups: ["", apps]
      resources: [pods, "*sets"]
      # names: [web]
      namespaces: ["!kube-system"]
      # paths: ["/openapi/*"]
      users: ["system:serviceaccount:*"]
      groups: ["!system:masters"]
      userAgents: ["*"]
      sources: [10.0.0.0/8]
      unpaginated: true
      # watchList: false
    backends: [10.0.0.2]
    # When those are down: any, or refuse.
    fallback: any
    limit:
      rate: 2
      burst: 10
      inFlight: 4
      # all or user
      per: user
      queue: 10
      queueTimeout: 1s
    deny: false
    log: false
    # Count what the rule would do, and do nothing.
    dryRun: true

guard:
  # Hold back the lists that make the apiservers slow for others. When this is off, `evenkeel status` says
  # whose would have been held, so you can watch it for a while first.
  enabled: false

sharedLists:
  # Answer identical lists and watch-lists from one fetch. Turn it on if many clients list the same collection at
  # once. An apiserver still authorises and audits each caller, but its audit entry then has another URI.
  enabled: false
  # Plurals, with or without their group. `*` stands for any text, and `!` excludes. Secrets are shared only if
  # they are named here in full. With no entry, all other resources are shared.
  resources: []

callers:
  # Members of these are never blocked or held, like those of system:masters and kubeadm:cluster-admins.
  # Name the groups of your on-call engineers.
  adminGroups: []
  # Ask once whose a token is, unless it is a service account's. Otherwise its user shows as "(token)".
  lookUpTokens: true
  # Name this many of the costliest callers in /metrics, which anyone who reaches admin.listen can read.
  metrics: 0

balance:
  # adaptive: a client's connection keeps to one backend, and the gateway moves connections to even the load.
  # request: each request goes to the least busy backend.
  # connection: a client's connection keeps to one backend, and GOAWAY evens the load.
  # source: a client's address keeps to one backend, the same on every gateway.
  mode: adaptive
  # How long a backend that has come back takes to get its full share.
  slowStart: 5s
  # The chance that a request makes its client reconnect. 0 also turns off load-aware GOAWAY.
  goawayChance: 0.001
  # Which HTTP/2 clients get those GOAWAYs: go or all. The JDK's client fails its open requests on one.
  # The default is go, or all if goawayChance is set.
  goawayClients: go

health:
  # A frozen backend is out after at most interval + timeout.
  interval: 1s
  # A stall shorter than this ejects nobody, and neither does one that all backends share.
  # Keep it above the 2 s that an apiserver gives etcd.
  timeout: 2500ms
  # Compare the backends with a read every 2 s, to find one that passes /readyz but fails, lags or is slow.
  compare: true
  # A named cluster that has had no client for this long is idle, and its ready backends are probed this seldom.
  idleAfter: 60s
  idleInterval: 10s

identity:
  # front-proxy: the gateway vouches for users with certificates, and the apiservers see no difference.
  # impersonate: it impersonates them, with the role in deploy/impersonate.yaml.
  # tokens-only: it has no credential, and those users get 401.
  mode: front-proxy
  # Change these four only if the apiservers' --requestheader-* flags leave out the usual names.
  userHeader: X-Remote-User
  groupHeader: X-Remote-Group
  uidHeader: X-Remote-Uid
  extraPrefix: X-Remote-Extra-
  # Further headers to remove from every request. Those that the apiservers trust are learned.
  stripHeaders: []
  stripPrefixes: []

watches:
  # Move a watch back to the backend that it started on, once that is healthy again. The default is true unless
  # rebalance is set.
  failback: true
  # Move any watch to even the counts, even one that has never had to move.
  rebalance: false
  # Keep quiet watches' cursors fresh, so that a rolling restart causes no "too old resource version".
  # It costs a few audited requests in each watcher's name whenever a backend joins.
  refresh: true
  # The most such requests a second on each backend.
  refreshRate: 200
  # How long a watch waits for a backend when none is left, before it is ended.
  resumeWindow: 30s

timeouts:
  # For a client's TLS handshake, and again for its HTTP/2 preface.
  handshake: 30s
  # For a client connection with no request open. It never cuts a watch, a log or a tunnel.
  idle: 90s
  # For a TCP connection to a backend. A slow handshake gets longer if the whole backend is slow.
  dial: 5s
  # By default a restart closes the port for under a second. Set these two only if clients can go to another gateway.
  # After SIGTERM: how long /readyz fails before the listener closes. Give it what your balancer needs to notice.
  # drainDelay: 5s
  # Then: how long requests have to finish. Watches are ended one by one over this time.
  # drain: 10s

limits:
  # Client connections. It is lowered to three quarters of the limit on open files, if that is less.
  connections: 50000
  # Open requests, watches among them. Past it, connections that have 100 or more get 429.
  requests: 500000
  # Responses whose clients have stopped reading; each holds up to 350 KiB. One connection gets a quarter.
  stalledStreams: 512
  # HTTP/2 streams on one client connection. Go clients open another connection when they need more.
  streamsPerConnection: 1000
  # Memory for unusually large headers of open requests. One connection gets a quarter; past that, 429.
  headerBuffer: 128Mi
  # Memory for bodies that are kept so that a request can be sent again. One connection gets a quarter.
  replayBuffer: 128Mi
  # Memory for watch events that are being put together. One connection gets a quarter.
  eventBuffer: 128Mi
  # Memory for shared lists. Make it at least twice the largest list; past it, requests are sent as they are.
  sharedListBuffer: 256Mi

log:
  # text or json
  format: text
  # error, warn, info or debug
  level: info
  # A line for each request.
  access: false
