{{- include "forward.validate" . -}}
{{- $name := include "forward.revisionName" . -}}
{{- $annotations := include "forward.revisionAnnotations" . | fromYaml -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "forward.metadataWith" (dict "root" . "name" $name "annotations" $annotations "labels" (include "forward.revisionLabels" . | fromYaml)) | nindent 2 }}
data:
  {{- include "forward.files" . | fromJson | toYaml | nindent 2 }}
