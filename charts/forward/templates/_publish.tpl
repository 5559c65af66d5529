{{/* The routes that have an externalUrl, as JSON: `ports` by host and then path, and the `secured` hosts. */}}
{{- define "forward.published" }}
{{- $ports := dict }}
{{- $secured := list }}
{{- range $forward := include "forward.forwards" . | fromJsonArray }}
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
{{- dict "ports" $ports "secured" $secured | toJson }}
{{- end }}

{{/* The Service to which an Ingress or an HTTPRoute leads. */}}
{{- define "forward.publishedService" }}
{{- $service := tpl .Values.ingress.service . | default (ternary "" (include "forward.fullname" .) .Values.sidecar.enabled) }}
{{- required "a sidecar has no Service of its own; set ingress.service to the parent's" $service }}
{{- end }}
