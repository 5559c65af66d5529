# README.md describes every value. Only image.repository and forwards have to be set.
image:
  repository: ""
  tag: ""
  digest: ""
  pullPolicy: ""
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""

forwards: []
clusters: {}
files: {}
admin:
  port: 9091
shutdown:
  delay: ""
  drain: 25s
memoryBudget: ""
proxy:
  http: ""
  https: ""
  noProxy: ""

sidecar:
  enabled: false

serviceAccount:
  create: true
  name: ""
  annotations: {}
rbac:
  create: true
  allowNodes: false

replicaCount: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilizationPercentage: 80
podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

service:
  type: ClusterIP
  annotations: {}
ingress:
  enabled: true
  service: ""
  className: ""
  secretName: ""
  annotations: {}
networkPolicy:
  enabled: false
  from:
    - podSelector: {}
  metricsFrom: []
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
test:
  path: /

resources:
  requests: {cpu: 50m, memory: 64Mi}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
podSecurityContext: {}
commonLabels: {}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
