{{- /* The same object as forward/manifests/ingress.py builds. */}}
{{- $ports := dict }}
{{- $secured := list }}
{{- range $forward := ternary (include "forward.forwards" . | fromJsonArray) list .Values.ingress.enabled }}
  {{- range .routes }}
    {{- if .externalUrl }}
      {{- $port := include "forward.exposedPort" $forward }}
      {{- if not $port }}
        {{- fail (printf "forward %s publishes %s, so it needs listen: \"0.0.0.0:PORT\"" $forward.name .externalUrl) }}
      {{- end }}
      {{- $route := include "forward.route" . | fromJson }}
      {{- $paths := get $ports $route.host | default dict }}
      {{- if hasKey $paths $route.path }}{{ fail (printf "two routes publish %s; keep one" .externalUrl) }}{{ end }}
      {{- $_ := set $ports $route.host (set $paths $route.path $port) }}
      {{- if hasPrefix "https:" (lower .externalUrl) }}{{ $secured = append $secured $route.host }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if $ports }}
{{- $service := tpl .Values.ingress.service . | default (ternary "" (include "forward.fullname" .) .Values.sidecar.enabled) }}
{{- $service = required "a sidecar has no Service of its own; set ingress.service to the parent's" $service }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "forward.metadataWith" (dict "root" . "annotations" .Values.ingress.annotations) | nindent 2 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $secured }}
  tls:
    - hosts: {{ uniq . | sortAlpha | toJson }}
      {{- with $.Values.ingress.secretName }}
      secretName: {{ tpl . $ | quote }}
      {{- end }}
  {{- end }}
  rules:
    {{- range $host, $paths := $ports }}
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
