{{- /* After `helm upgrade --reuse-values` from an older chart, the section and its defaults are missing. */}}
{{- $monitor := .Values.serviceMonitor | default dict }}
{{- if $monitor.enabled }}
{{- $metadata := include "forward-relay.metadata" (list . "-admin") }}
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "forward-relay.selectorLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ int .Values.admin.port }}, targetPort: relay-admin}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- mergeOverwrite (fromYaml $metadata) (dict "labels" ($monitor.labels | default dict)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "forward-relay.selectorLabels" . | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ $monitor.interval | default "30s" | quote }}}
{{- end }}
