{{- if and .Values.serviceMonitor.enabled (not .Values.sidecar.enabled) }}
{{- /* A Service of its own keeps the admin port off a load balancer. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "forward.fullname" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "forward.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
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
  name: {{ include "forward.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "forward.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "forward.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
