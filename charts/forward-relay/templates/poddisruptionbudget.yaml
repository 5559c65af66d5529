{{- /* After `helm upgrade --reuse-values` from an older chart, the section and its defaults are missing. */}}
{{- $budget := .Values.podDisruptionBudget | default dict }}
{{- if $budget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "forward-relay.metadata" (list . "") | nindent 2 }}
spec:
  maxUnavailable: {{ dig "maxUnavailable" 1 $budget | toJson }}
  selector:
    matchLabels:
      {{- include "forward-relay.selectorLabels" . | nindent 6 }}
{{- end }}
