{{- if (.Values.prometheusRule).enabled }}
{{- /* A ServiceMonitor's job is named after its Service. A sidecar is scraped as the parent sees fit. */}}
{{- $own := ternary `container="forward"` (printf `job="%s-metrics"` (include "forward.fullname" .)) .Values.sidecar.enabled }}
{{- $selector := tpl (.Values.prometheusRule.selector | default "") . | default (printf `namespace="%s",%s` .Release.Namespace $own) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "forward.metadataWith" (dict "root" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "SELECTOR" $selector | fromYaml | toYaml | nindent 2 }}
{{- end }}
