{{- include "forward.validate" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "forward.metadata" . | nindent 2 }}
data:
  {{- include "forward.files" . | fromJson | toYaml | nindent 2 }}
