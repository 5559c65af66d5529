{{- if .Values.rbac.create }}
{{- $account := include "forward.serviceAccountName" . }}
{{- $byNamespace := dict }}
{{- range include "forward.rights" . | fromJsonArray }}
  {{- if eq $account "default" }}
    {{- fail "the account default is every pod's, so it gets no rights; set serviceAccount.name or serviceAccount.create" }}
  {{- end }}
  {{- if and (eq .namespace "*") (not .name) }}
    {{- fail (printf "forward %s needs %s in the whole cluster; name its node or set allowNamespaces, or grant the rights yourself and set rbac.create to false" .forward .resource) }}
  {{- end }}
  {{- if and (eq .namespace "*") (not $.Values.rbac.allowNodes) }}
    {{- fail (printf "forward %s reaches a node, and nodes/proxy amounts to running commands there; set rbac.allowNodes to grant it" .forward) }}
  {{- end }}
  {{- $_ := set $byNamespace .namespace (append (get $byNamespace .namespace | default list) .) }}
{{- end }}

{{- range $namespace, $rights := $byNamespace }}
{{- $kind := ternary "ClusterRole" "Role" (eq $namespace "*") }}
{{- /* The suffix keeps apart releases of one name in several namespaces. */}}
{{- $suffix := ternary "" (printf ".%s" $.Release.Namespace) (eq $namespace $.Release.Namespace) }}
{{- $name := printf "%s%s" (include "forward.fullname" $) $suffix }}
{{- $metadata := dict "name" $name "labels" (include "forward.labels" $ | fromYaml) }}
{{- if ne $namespace "*" }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- include "forward.rules" $rights | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
