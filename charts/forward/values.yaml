# README.md describes every value. Only image.repository and forwards have to be set.
image:
  repository: ""
  tag: ""
  digest: ""
  pullPolicy: ""
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""

# A list, or a map by name. It has no default, since Helm warns when one kind replaces the other.
forwards:
clusters: {}
# Off until one of its keys is set: namespace, name or key.
clusterSecrets:
relay: ""
clusterDomain: ""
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
  extraRules: []

replicaCount: 1
strategy:
  type: RollingUpdate
  rollingUpdate: {}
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
  loadBalancerSourceRanges: []
httpRoute:
  parentRefs: []
  annotations: {}
ingress:
  enabled: true
  service: ""
  className: ""
  secretName: ""
  annotations: {}
# These have no value, since leaving one unset differs from both false and an empty list.
networkPolicy:
  enabled:
  from:
  metricsFrom:
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  selector: ""
  labels: {}
test:
  enabled:
  path: /

resources:
  requests: {cpu: 50m, memory: 64Mi}
securityContext:
  runAsNonRoot: true
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
podSecurityContext: {}
commonLabels: {}
commonAnnotations: {}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
extraArgs: []
extraEnv: []
extraInitContainers: []
extraVolumes: []
extraVolumeMounts: []
