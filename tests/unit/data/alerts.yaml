# For `promtool test rules`, beside the rules of a release x in the namespace home.
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'forward_cluster_up{namespace="home",job="x-forward-metrics",pod="p",cluster="prod"}'
        values: 1 0x20
      - series: 'forward_cluster_up{namespace="home",job="x-forward-metrics",pod="p",cluster="blip"}'
        values: 1 0 1x20
      - series: 'forward_cluster_up{namespace="home",job="another"}'
        values: 0x20
      - series: 'forward_endpoints_ready{namespace="home",job="x-forward-metrics",pod="p",forward="db"}'
        values: 0x20
      - series: 'forward_endpoints_ready{namespace="home",job="x-forward-metrics",pod="p",forward="web"}'
        values: 0 0 2x20
      # db fails 1 connection in 10. web fails 1 request in 100, on one long connection. idle has no traffic.
      - series: 'forward_connections_total{namespace="home",job="x-forward-metrics",pod="p",forward="db"}'
        values: 0+100x20
      - series: 'forward_errors_total{namespace="home",job="x-forward-metrics",pod="p",forward="db",reason="refused"}'
        values: 0+10x20
      - series: 'forward_connections_total{namespace="home",job="x-forward-metrics",pod="p",forward="web"}'
        values: 1x20
      - series: 'forward_http_requests_total{namespace="home",job="x-forward-metrics",pod="p",forward="web",method="GET",code="200"}'
        values: 0+1000x20
      - series: 'forward_errors_total{namespace="home",job="x-forward-metrics",pod="p",forward="web",reason="refused"}'
        values: 0+10x20
      - series: 'forward_connections_total{namespace="home",job="x-forward-metrics",pod="p",forward="idle"}'
        values: 0x20
      - series: 'forward_errors_total{namespace="home",job="x-forward-metrics",pod="p",forward="idle",reason="refused"}'
        values: 0x20
      - series: 'forward_config_last_reload_successful{namespace="home",job="x-forward-metrics",pod="p"}'
        values: 1 0x20
      - series: 'up{namespace="home",job="x-forward-metrics",pod="p"}'
        values: 1 0x20
    alert_rule_test:
      - {alertname: ForwardClusterDown, eval_time: 2m}
      - alertname: ForwardClusterDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {cluster: prod, severity: critical, namespace: home, job: x-forward-metrics, pod: p}
            exp_annotations:
              summary: p cannot use the cluster prod
              description: The apiserver is silent, or refuses the credentials. The pod's log says which.
      - {alertname: ForwardHasNoEndpoint, eval_time: 4m}
      - alertname: ForwardHasNoEndpoint
        eval_time: 5m
        exp_alerts:
          - exp_labels: {forward: db, severity: warning, namespace: home, job: x-forward-metrics, pod: p}
            exp_annotations:
              summary: The forward db in p has no ready endpoint
              description: Its target is down, missing or misspelt. Run `forward status` in the pod.
      - {alertname: ForwardErrors, eval_time: 9m}
      - alertname: ForwardErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {forward: db, severity: warning, namespace: home, job: x-forward-metrics, pod: p}
            exp_annotations:
              summary: Over 5% of the connections or requests of db in p fail
              description: The label `reason` of forward_errors_total, and the pod's log, say why.
      - {alertname: ForwardConfigNotReloaded, eval_time: 5m}
      - alertname: ForwardConfigNotReloaded
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: home, job: x-forward-metrics, pod: p}
            exp_annotations:
              summary: p has refused its new config
              description: It runs on with the last good one, but would not start again. The pod's log says why.
      - {alertname: ForwardNotScraped, eval_time: 5m}
      - alertname: ForwardNotScraped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: home, job: x-forward-metrics, pod: p}
            exp_annotations:
              summary: p gives no metrics
              description: It is down, or a NetworkPolicy keeps Prometheus out. No other alert can fire for it.
