{{- if (.Values.httpRoute).parentRefs }}
{{- /* An HTTPRoute's rules hold for all its hostnames, so each host has a route of its own. */}}
{{- range $host, $paths := (include "forward.published" . | fromJson).ports }}
{{- $service := include "forward.publishedService" $ }}
{{- $matches := dict }}
{{- range $path, $port := $paths }}
  {{- $_ := set $matches $port (append (get $matches $port | default list) (dict "path" (dict "type" "PathPrefix" "value" $path))) }}
{{- end }}
{{- /* A route may have only 16 rules, so paths share them. Before version 1.2 of the API, a rule may have only 8 matches. */}}
{{- $rules := list }}
{{- range $port, $all := $matches }}
  {{- $backend := dict "group" "" "kind" "Service" "name" $service "port" (atoi $port) "weight" 1 }}
  {{- range chunk 8 $all }}{{ $rules = append $rules (dict "matches" . "backendRefs" (list $backend)) }}{{ end }}
{{- end }}
{{- $name := printf "%s-%s" (include "forward.fullname" $) (sha256sum $host | trunc 8) }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "forward.metadataWith" (dict "root" $ "name" $name "annotations" $.Values.httpRoute.annotations) | nindent 2 }}
spec:
  {{- dict "parentRefs" $.Values.httpRoute.parentRefs "hostnames" (list $host) "rules" $rules | toYaml | nindent 2 }}
{{- end }}
{{- end }}
