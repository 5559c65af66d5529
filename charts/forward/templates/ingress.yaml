{{- /* The same object as forward/manifests/ingress.py builds. */}}
{{- if and .Values.ingress.enabled (not (.Values.httpRoute).parentRefs) }}
{{- $published := include "forward.published" . | fromJson }}
{{- if $published.ports }}
{{- $service := include "forward.publishedService" . }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "forward.metadataWith" (dict "root" . "annotations" .Values.ingress.annotations) | nindent 2 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $published.secured }}
  tls:
    - hosts: {{ uniq . | sortAlpha | toJson }}
      {{- with $.Values.ingress.secretName }}
      secretName: {{ tpl . $ | quote }}
      {{- end }}
  {{- end }}
  rules:
    {{- range $host, $paths := $published.ports }}
    - host: {{ quote $host }}
      http:
        paths:
          {{- range $path, $port := $paths }}
          - path: {{ quote $path }}
            pathType: Prefix
            backend: {service: {name: {{ quote $service }}, port: {number: {{ $port }}}}}
          {{- end }}
    {{- end }}
{{- end }}
{{- end }}
