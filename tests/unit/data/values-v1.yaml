# Frozen: every later chart must accept these values and honour them. Add a new file; never edit this one.
image: {repository: registry.example/forward, tag: "7", digest: "", pullPolicy: IfNotPresent}
imagePullSecrets: [{name: pull}]
nameOverride: bridge
fullnameOverride: edge
forwards:
  - {name: db, listen: "0.0.0.0:5432", target: {name: db, port: 5432, cluster: prod}}
  - {name: local, listen: 6379, target: {kind: sts, name: redis, namespace: data}}
  - name: Web_1
    listen: "0.0.0.0:80"
    protocol: http
    routes:
      - externalUrl: https://shop.example.com/api
        target: {name: api, port: 443, scheme: https, tls: {caFile: ca.crt}}
      - {path: /node, target: {kind: node, name: worker, port: 9100}}
    options: {accessLog: true}
clusters:
  prod: {secretName: prod-kubeconfig, key: config, context: admin, trusted: false}
files: {ca.crt: "a certificate\n"}
admin: {port: 9191}
shutdown: {delay: 10s, drain: 1m30s}
proxy: {http: "http://proxy:3128", https: "http://proxy:3129", noProxy: 10.0.0.0/8}
sidecar: {enabled: false}
serviceAccount: {create: true, name: bridge, annotations: {a: account}}
rbac: {create: true, allowNodes: true}
replicaCount: 3
autoscaling: {enabled: true, minReplicas: 3, maxReplicas: 6, targetCPUUtilizationPercentage: 70}
podDisruptionBudget: {enabled: true, maxUnavailable: 50%}
service: {type: NodePort, annotations: {a: service}}
ingress: {enabled: true, service: "", className: traefik, secretName: shop-tls, annotations: {a: ingress}}
networkPolicy:
  enabled: true
  from: [{podSelector: {matchLabels: {app: shop}}}]
  metricsFrom: [{namespaceSelector: {matchLabels: {team: metrics}}}]
serviceMonitor: {enabled: true, interval: 10s, labels: {release: prometheus}}
test: {path: /health}
resources: {requests: {cpu: 100m, memory: 80Mi}, limits: {memory: 256Mi}}
securityContext: {runAsUser: 1000}
podSecurityContext: {fsGroup: 1000}
commonLabels: {team: edge}
podLabels: {a: pod}
podAnnotations: {a: pod}
nodeSelector: {pool: edge}
tolerations: [{key: edge, operator: Exists}]
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - {weight: 1, preference: {matchExpressions: [{key: fast, operator: Exists}]}}
topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: ScheduleAnyway}]
priorityClassName: high
extraArgs: [--log-format, json]
extraEnv: [{name: TZ, value: UTC}]
extraVolumes: [{name: scratch, emptyDir: {}}]
extraVolumeMounts: [{name: scratch, mountPath: /tmp}]
