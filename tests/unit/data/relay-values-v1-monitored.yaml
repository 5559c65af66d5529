# The values that 0.2.0 added to the relay's chart. They must keep installing: add a new file, never edit this.
podDisruptionBudget: {enabled: true, maxUnavailable: 0}
serviceMonitor: {enabled: true, interval: 10s, labels: {release: prometheus}}
