{{- if and .Values.networkPolicy.enabled (not .Values.sidecar.enabled) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "forward.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "forward.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* The test pod also keeps this list from being empty, which would admit everyone. */}}
    - from:
        - podSelector:
            matchLabels: {kube-forward/test: {{ include "forward.fullname" . | quote }}}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        {{- range include "forward.exposed" . | fromJsonArray }}
        - port: {{ int .port }}
        {{- end }}
    {{- with .Values.networkPolicy.metricsFrom }}
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        - port: {{ int $.Values.admin.port }}
    {{- end }}
{{- end }}
