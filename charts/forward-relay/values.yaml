# README.md describes every value. Only image.repository and allow have to be set.
image:
  repository: ""
  tag: ""
  digest: ""
  pullPolicy: ""
imagePullSecrets: []

allow: []
users: []

replicaCount: 1
resumeTimeout: 2m
drainSeconds: 120
admin:
  port: 9091
podDisruptionBudget:
  enabled: false
  maxUnavailable: 1
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
test:
  enabled:
  destinations: []

resources:
  requests: {cpu: 50m, memory: 96Mi}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
podSecurityContext: {}
commonLabels: {}
commonAnnotations: {}
podLabels: {}
podAnnotations: {}
hostAliases: []
dnsConfig: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
extraArgs: []
