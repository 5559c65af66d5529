{{/*
The rights that the forwards need in this cluster, by the rules of forward/manifests/rbac.py: a JSON list
of {forward, namespace, group, resource, name}. The namespace "*" takes a ClusterRole; the name "" is any.
*/}}
{{- define "forward.rights" -}}
{{- $rights := list -}}
{{- $relayRights := list -}}
{{- range $resource := .Values.relay | empty | ternary list (list "pods" "pods/portforward") -}}
  {{- $relayRights = append $relayRights (dict "namespace" $.Values.relay "resource" $resource) -}}
{{- end -}}
{{- range $forward := include "forward.forwards" . | fromJsonArray -}}
  {{- $protocol := .protocol | default "tcp" | lower -}}
  {{- $needed := list -}}
  {{- if and (eq $protocol "gateway") (include "forward.allowsDefaultCluster" (.options | default dict)) -}}
    {{- $needed = include "forward.gatewayRights" (.options | default dict) | fromJsonArray -}}
    {{- if has ((.options).transport | default "auto") (list "auto" "relay") }}{{ $needed = concat $needed $relayRights }}{{ end -}}
  {{- end -}}
  {{- with (.tls).secret }}{{ $needed = append $needed (dict "resource" "secrets" "name" .) }}{{ end -}}
  {{- range include "forward.targets" . | fromJsonArray -}}
    {{- if and (.tls).secret (not .cluster) -}}
      {{- $needed = append $needed (dict "resource" "secrets" "name" .tls.secret "namespace" (.namespace | default "")) -}}
    {{- end -}}
    {{- if not (or .url .cluster) -}}
      {{- $needed = concat $needed (include "forward.targetRights" (dict "target" . "protocol" $protocol) | fromJsonArray) -}}
      {{- if include "forward.mayTakeRelay" . }}{{ $needed = concat $needed $relayRights }}{{ end -}}
    {{- end -}}
  {{- end -}}
  {{- range concat $needed (include "forward.tenantRights" (dict "root" $ "forward" .) | fromJsonArray) -}}
    {{- $rights = append $rights (merge (deepCopy .) (dict "forward" $forward.name "namespace" $.Release.Namespace "group" "" "name" "")) -}}
  {{- end -}}
{{- end -}}
{{- toJson $rights -}}
{{- end }}

{{/* Given a target: not empty if it may be reached through the relay, when one is configured. */}}
{{- define "forward.mayTakeRelay" -}}
{{- $kind := (include "forward.kind" (.kind | default "service") | fromJson).kind -}}
{{- $exposesToken := and .tokenFile (not (include "forward.isVerified" .)) -}}
{{- if and (has (.transport | default "auto") (list "auto" "relay")) (ne $kind "node") (not $exposesToken) }}yes{{ end -}}
{{- end }}

{{- define "forward.targetRights" -}}
{{- $target := .target -}}
{{- $type := include "forward.kind" ($target.kind | default "service") | fromJson -}}
{{- $kind := $type.kind -}}
{{- $name := $target.name | default "" -}}
{{- $port := $target.port | default "" | toString -}}

{{- $transports := list ($target.transport | default "auto") -}}
{{- if has "auto" $transports -}}
  {{- $transports = list (ternary "proxy" "portforward" (eq $kind "node")) -}}
  {{- if and (eq .protocol "http") (not (include "forward.isVerified" $target)) (not (include "forward.hasCredentials" $target)) }}{{ $transports = append $transports "proxy" | uniq }}{{ end -}}
{{- end -}}
{{- if eq $kind "host" }}{{ $transports = list "relay" }}{{ end -}}
{{- $proxyOnly := eq (join "," $transports) "proxy" -}}
{{- $picksPods := and (eq $kind "service") (or $target.hostname $target.includeUnready (eq ($target.balance | default "") "one")) -}}
{{- $fullyNamed := and $name (not $picksPods) (or (eq $kind "node") (and (eq $kind "service") $port) (and (eq $kind "pod") (regexMatch "^[0-9]+$" $port))) -}}

{{- $rights := list -}}
{{- if not (or (eq $kind "host") (and $proxyOnly $fullyNamed)) -}}
  {{- $rights = append $rights (dict "group" $type.group "resource" (printf "%ss" $kind) "name" $name) -}}
  {{- if and (eq $kind "service") (or $picksPods (not $proxyOnly)) -}}
    {{- $rights = append $rights (dict "group" "discovery.k8s.io" "resource" "endpointslices") -}}
  {{- end -}}
  {{- if not (has $kind (list "service" "pod" "node")) }}{{ $rights = append $rights (dict "resource" "pods") }}{{ end -}}
{{- end -}}
{{- if has "portforward" $transports -}}
  {{- $rights = append $rights (dict "resource" "pods/portforward" "name" (ternary $name "" (eq $kind "pod"))) -}}
{{- end -}}
{{- if has "proxy" $transports -}}
  {{- /* RBAC takes the URL's whole scheme:name:port segment for the object's name. */ -}}
  {{- $id := ternary (printf "https:%s:%s" $name $port) (printf "%s:%s" $name $port | trimSuffix ":") (eq ($target.scheme | default "") "https") -}}
  {{- $resource := printf "%ss/proxy" (ternary $kind "pod" (and (has $kind (list "service" "node")) (not $picksPods))) -}}
  {{- $rights = append $rights (dict "resource" $resource "name" (ternary "" $id (not $fullyNamed))) -}}
{{- end -}}
{{- range $rights }}{{ $_ := set . "namespace" (ternary "*" ($target.namespace | default "") (or (eq $kind "node") ($target.allNamespaces | default false))) }}{{ end -}}
{{- toJson $rights -}}
{{- end }}

{{/* Given a gateway's options: not empty if it serves requests from this cluster. */}}
{{- define "forward.allowsDefaultCluster" -}}
{{- if dig "allowDefaultCluster" (not (hasKey . "allowClusters")) . }}yes{{ end -}}
{{- end }}

{{- define "forward.gatewayRights" -}}
{{- $transport := .transport | default "auto" -}}
{{- $resources := list "services" "pods" -}}
{{- if has $transport (list "auto" "portforward") }}{{ $resources = append $resources "pods/portforward" }}{{ end -}}
{{- if has $transport (list "auto" "proxy") }}{{ $resources = append $resources "pods/proxy" }}{{ end -}}
{{- if and .allowNodes (has $transport (list "auto" "proxy")) }}{{ $resources = append $resources "services/proxy" }}{{ end -}}
{{- $rights := list -}}
{{- range $namespace := .allowNamespaces | default (list "*") -}}
  {{- range $resources }}{{ $rights = append $rights (dict "namespace" $namespace "resource" .) }}{{ end -}}
{{- end -}}
{{- if .allowNodes }}{{ $rights = append $rights (dict "namespace" "*" "resource" "nodes/proxy") }}{{ end -}}
{{- toJson $rights -}}
{{- end }}

{{/* Given any of kubectl's spellings: {kind, group} as JSON. */}}
{{- define "forward.kind" -}}
{{- $word := lower . | splitList "." | first -}}
{{- $short := dict "service" "svc" "pod" "po" "node" "no" "replicationcontroller" "rc" "deployment" "deploy" "statefulset" "sts" "daemonset" "ds" "replicaset" "rs" "job" "job" -}}
{{- $groups := dict "deployment" "apps" "statefulset" "apps" "daemonset" "apps" "replicaset" "apps" "job" "batch" -}}
{{- $found := ternary (dict "kind" "host") dict (eq (lower .) "host") -}}
{{- range $kind, $abbreviation := $short -}}
  {{- if has $word (list $kind (printf "%ss" $kind) $abbreviation) }}{{ $found = dict "kind" $kind "group" (get $groups $kind) }}{{ end -}}
{{- end -}}
{{- if not $found }}{{ fail (printf "cannot forward to the kind %q; use one of %s" . (keys $short | sortAlpha | join ", ")) }}{{ end -}}
{{- toJson $found -}}
{{- end }}

{{/* Given a list of rights: a Role's rules. */}}
{{- define "forward.rules" -}}
{{- $names := dict -}}
{{- range . -}}
  {{- $key := printf "%s %s" .group .resource -}}
  {{- $_ := set $names $key (append (get $names $key | default list) .name) -}}
{{- end -}}
{{- $rules := list -}}
{{- range $key, $some := $names -}}
  {{- $resource := splitList " " $key | last -}}
  {{- $verbs := list "list" "watch" -}}
  {{- if hasSuffix "/portforward" $resource }}{{ $verbs = list "create" }}{{ end -}}
  {{- if hasSuffix "/proxy" $resource }}{{ $verbs = list "get" "create" "update" "patch" "delete" }}{{ end -}}
  {{- $rule := dict "apiGroups" (splitList " " $key | initial) "resources" (list $resource) "verbs" $verbs -}}
  {{- if not (has "" $some) }}{{ $_ := set $rule "resourceNames" (uniq $some | sortAlpha) }}{{ end -}}
  {{- $rules = append $rules $rule -}}
{{- end -}}
{{- toYaml $rules -}}
{{- end }}

{{/* Each namespace's rules, the user's own included, as JSON. */}}
{{- define "forward.rulesByNamespace" -}}
{{- $rights := dict -}}
{{- range include "forward.rights" . | fromJsonArray -}}
  {{- $_ := set $rights .namespace (append (get $rights .namespace | default list) .) -}}
{{- end -}}
{{- $rules := dict -}}
{{- range $namespace, $some := $rights }}{{ $_ := set $rules $namespace (include "forward.rules" $some | fromYamlArray) }}{{ end -}}
{{- range .Values.rbac.extraRules -}}
  {{- $namespace := .namespace | default $.Release.Namespace -}}
  {{- $_ := set $rules $namespace (append (get $rules $namespace | default list) (omit . "namespace")) -}}
{{- end -}}
{{- toJson $rules -}}
{{- end }}

{{/* Given {name, namespace, home}: the kind, name and namespace of the Role for that namespace, as JSON. */}}
{{- define "forward.role" -}}
{{- /* The suffix prevents a clash between releases that have the same name in different namespaces. */ -}}
{{- $name := ternary .name (printf "%s.%s" .name .home) (eq .namespace .home) -}}
{{- $isGlobal := eq .namespace "*" -}}
{{- dict "kind" (ternary "ClusterRole" "Role" $isGlobal) "name" $name "namespace" (ternary "" .namespace $isGlobal) | toJson -}}
{{- end }}

{{/* Not empty if the container needs its account's token. A plug-in with no target may choose targets itself. */}}
{{- define "forward.needsToken" -}}
{{- if or .Values.rbac.extraRules .Values.clusterSecrets (include "forward.rights" . | fromJsonArray) }}yes{{ end -}}
{{- range include "forward.forwards" . | fromJsonArray -}}
  {{- if not (or (include "forward.targets" . | fromJsonArray) (has (.protocol | default "tcp" | lower) (list "tcp" "http" "gateway"))) }}yes{{ end -}}
{{- end -}}
{{- end }}
