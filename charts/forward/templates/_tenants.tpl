{{/* clusterSecrets, by the rules of forward/model/secrets.py and forward/manifests/rbac.py. */}}

{{/* Given {root, forward}: a JSON list of the clusters that it names and `clusters` does not list. "*" is any. */}}
{{- define "forward.tenants" -}}
{{- $names := list -}}
{{- if eq (.forward.protocol | default "tcp" | lower) "gateway" }}{{ $names = (.forward.options).allowClusters | default list }}{{ end -}}
{{- range include "forward.targets" .forward | fromJsonArray }}{{ $names = append $names (.cluster | default "" | toString) }}{{ end -}}
{{- $tenants := list -}}
{{- range compact $names }}{{ if not (hasKey $.root.Values.clusters .) }}{{ $tenants = append $tenants . }}{{ end }}{{ end -}}
{{- toJson $tenants -}}
{{- end }}

{{/* Given {root, cluster}: its Secret's {name, namespace}, as JSON. */}}
{{- define "forward.tenantSecret" -}}
{{- $secrets := .root.Values.clusterSecrets -}}
{{- $name := $secrets.name | default "{cluster}-kubeconfig" | replace "{cluster}" .cluster -}}
{{- dict "name" $name "namespace" ($secrets.namespace | default "" | replace "{cluster}" .cluster) | toJson -}}
{{- end }}

{{/* Given {root, forward}: the rights to read its tenants' Secrets.
There are none if their namespace contains {cluster}, since such a right would cover the whole cluster. */}}
{{- define "forward.tenantRights" -}}
{{- $rights := list -}}
{{- $secrets := .root.Values.clusterSecrets | default dict -}}
{{- if and $secrets (not (contains "{cluster}" ($secrets.namespace | default ""))) -}}
  {{- range include "forward.tenants" . | fromJsonArray -}}
    {{- $secret := include "forward.tenantSecret" (dict "root" $.root "cluster" .) | fromJson -}}
    {{- $rights = append $rights (dict "resource" "secrets" "namespace" $secret.namespace "name" (ternary "" $secret.name (eq . "*"))) -}}
  {{- end -}}
{{- end -}}
{{- toJson $rights -}}
{{- end }}

{{/* Given {root, forward}: fails on a cluster that can never be found. */}}
{{- define "forward.validateClusters" -}}
{{- $values := .root.Values -}}
{{- $forward := .forward -}}
{{- $secrets := $values.clusterSecrets | default dict -}}
{{- if and $secrets.name (not (contains "{cluster}" (print $secrets.name " " $secrets.namespace))) -}}
  {{- fail "clusterSecrets: every cluster would have the same Secret; put {cluster} in name or namespace" -}}
{{- end -}}
{{- range include "forward.tenants" . | fromJsonArray -}}
  {{- if eq . "*" -}}
    {{- if not $forward.options.allowNamespaces -}}
      {{- fail (printf "forward %s: with \"*\" in allowClusters, a client would reach every namespace of every cluster; set allowNamespaces" $forward.name) -}}
    {{- else if not (or $values.clusters $values.clusterSecrets) -}}
      {{- fail (printf "forward %s: there is no cluster for * to stand for; add clusters or clusterSecrets" $forward.name) -}}
    {{- end -}}
  {{- else if not $values.clusterSecrets -}}
    {{- fail (printf "forward %s: there is no cluster %s; add it under clusters" $forward.name .) -}}
  {{- else -}}
    {{- $secret := include "forward.tenantSecret" (dict "root" $.root "cluster" .) | fromJson -}}
    {{- if not (and (regexMatch "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$" $secret.name) (regexMatch "^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$" $secret.namespace)) -}}
      {{- fail (printf "forward %s: there is no cluster %s, and no Secret can be named after it" $forward.name .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range include "forward.targets" $forward | fromJsonArray -}}
  {{- if and .cluster (eq (.transport | default "") "direct") (not (hasKey $values.clusters (toString .cluster))) -}}
    {{- fail (printf "forward %s: a cluster from clusterSecrets is not trusted to pick an address; use another transport than direct" $forward.name) -}}
  {{- end -}}
{{- end -}}
{{- end }}
