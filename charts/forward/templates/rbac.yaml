{{- if .Values.rbac.create }}
{{- range include "forward.rights" . | fromJsonArray }}
  {{- if and (eq .namespace "*") (not .name) }}
    {{- fail (printf "forward %s needs %s in the whole cluster; name its node or its namespace, or set allowNamespaces, or grant the rights yourself and set rbac.create to false" .forward .resource) }}
  {{- end }}
  {{- if and (eq .namespace "*") (not $.Values.rbac.allowNodes) }}
    {{- fail (printf "forward %s reaches a node, and nodes/proxy amounts to running commands there; set rbac.allowNodes to grant it" .forward) }}
  {{- end }}
{{- end }}

{{- $account := include "forward.serviceAccountName" . }}
{{- $name := include "forward.revisionName" . }}
{{- $annotations := include "forward.revisionAnnotations" . | fromYaml }}
{{- $labels := include "forward.revisionLabels" . | fromYaml }}
{{- range $namespace, $rules := include "forward.rulesByNamespace" . | fromJson }}
{{- if eq $account "default" }}
  {{- fail "the account default is every pod's, so it gets no rights; set serviceAccount.name or serviceAccount.create" }}
{{- end }}
{{- $role := include "forward.role" (dict "name" $name "namespace" $namespace "home" $.Release.Namespace) | fromJson }}
{{- $metadata := include "forward.metadataWith" (dict "root" $ "name" $role.name "namespace" $role.namespace "annotations" $annotations "labels" $labels) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}
metadata:
  {{- $metadata | nindent 2 }}
rules:
  {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}Binding
metadata:
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role.kind }}, name: {{ quote $role.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
