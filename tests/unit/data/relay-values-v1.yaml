# Every value of the relay's chart, as first released. It must keep installing: add a new file, never edit this.
image: {repository: registry.example/forward, tag: 1, digest: "", pullPolicy: IfNotPresent}
imagePullSecrets: [{name: pull}]
allow: ["10.20.30.0/24:5432", 10.1.2.3, "fd00::/8", "[fd00::1]:80", "db.example.internal:5432", "*.svc.cluster.local"]
users:
  - {kind: Group, name: developers}
  - {kind: User, name: "oidc:a@example.com", apiGroup: rbac.authorization.k8s.io}
  - {kind: ServiceAccount, name: ci, namespace: build}
replicaCount: 2
resumeTimeout: 1m30s
drainSeconds: 600
admin: {port: 9100}
test: {destinations: ["db.example.internal:5432", "[fd00::1]:80"]}
resources: {limits: {memory: 512Mi}}
securityContext: {runAsUser: 1000}
podSecurityContext: {fsGroup: 1000}
commonLabels: {team: data}
commonAnnotations: {owner: data}
podLabels: {tier: edge}
podAnnotations: {prometheus.io/scrape: "true"}
hostAliases: [{ip: 10.20.30.40, hostnames: [db.example.internal]}]
dnsConfig: {options: [{name: ndots, value: "1"}]}
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: []}}
topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}]
priorityClassName: high
extraArgs: [--log-format, json]
