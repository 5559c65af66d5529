{{- if .Values.serviceAccount.create }}
{{- $name := include "forward.serviceAccountName" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "forward.metadataWith" (dict "root" . "name" $name "annotations" .Values.serviceAccount.annotations) | nindent 2 }}
# The forward container mounts a token of its own, if it needs one.
automountServiceAccountToken: false
{{- end }}
