# Prometheus's rules. The chart puts its label matchers in place of the word in capitals.
groups:
  - name: forward
    rules:
      - alert: ForwardClusterDown
        expr: >-
          forward_cluster_up{SELECTOR} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.pod }} cannot use the cluster {{ or $labels.cluster "that it runs in" }}'
          description: The apiserver is silent, or refuses the credentials. The pod's log says which.
      - alert: ForwardHasNoEndpoint
        expr: >-
          forward_endpoints_ready{SELECTOR} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The forward {{ $labels.forward }} in {{ $labels.pod }} has no ready endpoint
          description: Its target is down, missing or misspelt. Run `forward status` in the pod.
      - alert: ForwardErrors
        # A connection that carries HTTP can fail once for each request.
        expr: >-
          sum without (reason) (rate(forward_errors_total{SELECTOR}[5m]))
          > 0.05 * (
            sum without (method, code) (rate(forward_http_requests_total{SELECTOR}[5m]))
            or rate(forward_connections_total{SELECTOR}[5m])
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the connections or requests of {{ $labels.forward }} in {{ $labels.pod }} fail
          description: The label `reason` of forward_errors_total, and the pod's log, say why.
      - alert: ForwardConfigNotReloaded
        expr: >-
          forward_config_last_reload_successful{SELECTOR} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.pod }} has refused its new config'
          description: It runs on with the last good one, but would not start again. The pod's log says why.
      - alert: ForwardNotScraped
        expr: >-
          up{SELECTOR} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.pod }} gives no metrics'
          description: It is down, or a NetworkPolicy keeps Prometheus out. No other alert can fire for it.
