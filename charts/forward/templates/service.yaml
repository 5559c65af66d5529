{{- if not .Values.sidecar.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "forward.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "forward.selectorLabels" . | nindent 4 }}
  ports:
    {{- range include "forward.exposed" . | fromJsonArray }}
    - {name: {{ quote .name }}, port: {{ int .port }}, targetPort: {{ int .port }}}
    {{- end }}
{{- end }}
