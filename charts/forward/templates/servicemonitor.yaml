{{- if and .Values.serviceMonitor.enabled (not .Values.sidecar.enabled) }}
{{- /* A Service of its own keeps the admin port off a load balancer. */}}
apiVersion: v1
kind: Service
metadata:
  {{- $name := printf "%s-metrics" (include "forward.fullname" .) }}
  {{- include "forward.metadataWith" (dict "root" . "name" $name "labels" (dict "app.kubernetes.io/component" "metrics")) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "forward.selectorLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ int .Values.admin.port }}, targetPort: forward-admin}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "forward.metadataWith" (dict "root" . "labels" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "forward.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
