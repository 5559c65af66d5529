{{/* The forwards as a JSON list. Values may give them as a map by name, in which null removes one.
Each gains the clusterDomain of its target's cluster, for the templates alone. */}}
{{- define "forward.forwards" -}}
{{- $forwards := .Values.forwards | default list | deepCopy -}}
{{- if kindIs "map" $forwards -}}
  {{- $forwards = list -}}
  {{- range $name, $forward := .Values.forwards -}}
    {{- if ne (($forward).name | default $name | toString) $name }}{{ fail (printf "forwards.%s: its key is its name; drop name" $name) }}{{ end -}}
    {{- with $forward }}{{ $forwards = append $forwards (set (deepCopy .) "name" $name) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- range $forwards -}}
  {{- $cluster := get ($.Values.clusters | default dict) (toString (.target).cluster) | default dict -}}
  {{- $_ := set . "clusterDomain" ($cluster.clusterDomain | default $.Values.clusterDomain | default "cluster.local" | lower | trimAll ".") -}}
  {{- with .tls }}{{ if .secret }}{{ $_ := set . "secret" (tpl .secret $) }}{{ end }}{{ end -}}
  {{- range prepend (.routes | default list) . -}}
    {{- with (.target).tls }}{{ if .secret }}{{ $_ := set . "secret" (tpl .secret $) }}{{ end }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- toJson $forwards -}}
{{- end }}

{{/* A native sidecar gets SIGTERM after the app has ended, so by default it need not wait for clients. */}}
{{- define "forward.shutdown" -}}
{{- $delay := toString .Values.shutdown.delay | default (ternary "0s" "5s" .Values.sidecar.enabled) -}}
{{- dict "delay" $delay "drain" (toString .Values.shutdown.drain) | toYaml -}}
{{- end }}

{{/* Given durations with spaces between: their sum in whole seconds. */}}
{{- define "forward.seconds" -}}
{{- $units := dict "ms" 0.001 "s" 1 "" 1 "m" 60 "h" 3600 -}}
{{- $seconds := 0.0 -}}
{{- range regexFindAll "[0-9.]+[a-z]*" (toString .) -1 -}}
  {{- $seconds = addf $seconds (mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[a-z]+" .))) -}}
{{- end -}}
{{- ceil $seconds | int -}}
{{- end }}

{{- define "forward.gracePeriod" -}}
{{- $shutdown := include "forward.shutdown" . | fromYaml -}}
{{- include "forward.seconds" (printf "%s %s 5s" $shutdown.delay $shutdown.drain) -}}
{{- end }}

{{/* The ConfigMap's data. It has no `ingress`: the chart owns that object, not the pod. */}}
{{- define "forward.files" -}}
{{- $forwards := list -}}
{{- range include "forward.forwards" . | fromJsonArray }}{{ $forwards = append $forwards (omit . "clusterDomain") }}{{ end -}}
{{- $config := dict "version" 1 "forwards" $forwards -}}
{{- $_ := set $config "admin" (dict "listen" (printf "0.0.0.0:%d" (int .Values.admin.port))) -}}
{{- $_ = set $config "shutdown" (include "forward.shutdown" . | fromYaml) -}}
{{- with .Values.memoryBudget }}{{ $_ = set $config "memoryBudget" . }}{{ end -}}
{{- $clusters := dict -}}
{{- range $name, $cluster := .Values.clusters -}}
  {{- $path := printf "/etc/forward-clusters/%s/%s" $name ($cluster.key | default "value") -}}
  {{- $entry := dict "kubeconfig" $path "trusted" ($cluster.trusted | default false) -}}
  {{- with $cluster.context }}{{ $_ = set $entry "context" . }}{{ end -}}
  {{- with $cluster.relay }}{{ $_ = set $entry "relay" . }}{{ end -}}
  {{- with $cluster.clusterDomain }}{{ $_ = set $entry "clusterDomain" . }}{{ end -}}
  {{- $_ = set $clusters $name $entry -}}
{{- end -}}
{{- with .Values.relay }}{{ $_ = set $config "relay" . }}{{ end -}}
{{- with .Values.clusterDomain }}{{ $_ = set $config "clusterDomain" . }}{{ end -}}
{{- with .Values.clusterSecrets }}{{ $_ = set $config "clusterSecrets" . }}{{ end -}}
{{- with $clusters }}{{ $_ = set $config "clusters" . }}{{ end -}}
{{- merge (dict "forward.yaml" (toYaml $config | printf "%s\n")) .Values.files | toJson -}}
{{- end }}

{{/* Given a forward: its TCP port, if that is fixed. */}}
{{- define "forward.port" -}}
{{- if not (hasPrefix "unix:" (toString .listen)) }}{{ regexFind "[0-9]+$" (toString .listen) | atoi | default "" }}{{ end -}}
{{- end }}

{{/* Given a forward: its TCP port if it listens off loopback, else nothing. */}}
{{- define "forward.exposedPort" -}}
{{- $listen := toString .listen | lower -}}
{{- if not (regexMatch "^(unix:.*|((localhost|127(\\.[0-9]+){3}|\\[::1\\])?:)?[0-9]+|.*:0+)$" $listen) -}}
{{- regexFind "[0-9]+$" $listen | atoi -}}
{{- end -}}
{{- end }}

{{/* A JSON list of the forwards that the Service offers. */}}
{{- define "forward.exposed" -}}
{{- $exposed := list -}}
{{- range $forward := include "forward.forwards" . | fromJsonArray -}}
  {{- with include "forward.exposedPort" $forward -}}
    {{- $name := ternary $forward.name (printf "port-%s" .) (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $forward.name) -}}
    {{- $entry := dict "name" $name "port" (atoi .) "protocol" ($forward.protocol | default "tcp" | lower) -}}
    {{- $_ := set $entry "connect" (include "forward.seconds" ($forward.timeouts).connect | atoi | default 30) -}}
    {{- $_ := set $entry "tls" (not (empty $forward.tls)) -}}
    {{- /* Whether `forward explain` tries its target, so that `helm test` need not wait for a reset. */ -}}
    {{- $own := include "forward.ownTarget" $forward | fromJson -}}
    {{- $_ := set $entry "explained" (and (eq $entry.protocol "tcp") (not $own.url)) -}}
    {{- if and (not $forward.target) $forward.routes -}}
      {{- $_ := set $entry "route" (include "forward.route" (first $forward.routes) | fromJson) -}}
    {{- end -}}
    {{- $exposed = append $exposed $entry -}}
  {{- end -}}
{{- end -}}
{{- toJson $exposed -}}
{{- end }}

{{/* Given a route: its host and path, as JSON. */}}
{{- define "forward.route" -}}
{{- $url := .externalUrl | default "" -}}
{{- $host := .host | default (regexReplaceAll "^[^/]*//([^/:]*).*" $url "${1}") | lower | trimSuffix "." -}}
{{- $path := .path | default (regexReplaceAll "^[^/]*//[^/]*" $url "") -}}
{{- dict "host" $host "path" (regexReplaceAll "/+$" $path "" | replace " " "%20" | default "/") | toJson -}}
{{- end }}

{{/* Fails on values that would leave the pod unable to start, or of no use. */}}
{{- define "forward.validate" -}}
{{- $forwards := include "forward.forwards" . | fromJsonArray -}}
{{- if not $forwards }}{{ fail "set forwards to a list, as in the config file, or to a map by name" }}{{ end -}}
{{- $_ := include "forward.hostAliases" . -}}
{{- $names := dict -}}
{{- $listeners := dict (toString (int .Values.admin.port)) (dict "0.0.0.0" "the admin server") -}}
{{- range $forward := $forwards -}}
  {{- if hasKey $names .name }}{{ fail (printf "forward %s: the name %s is taken; change one" .name .name) }}{{ end -}}
  {{- $_ := set $names .name true -}}
  {{- with $port := include "forward.port" . -}}
    {{- $address := include "forward.address" $forward -}}
    {{- $rivals := get $listeners $port | default dict -}}
    {{- range $other, $owner := $rivals -}}
      {{- if or (eq $other $address) (has "0.0.0.0" (list $other $address)) (has "::" (list $other $address)) -}}
        {{- fail (printf "forward %s: the port %s is taken by %s; change one" $forward.name $port $owner) -}}
      {{- end -}}
    {{- end -}}
    {{- $_ := set $listeners $port (set $rivals $address (printf "the forward %s" $forward.name)) -}}
  {{- end -}}
  {{- $targets := include "forward.targets" . | fromJsonArray -}}
  {{- $protocol := .protocol | default "tcp" | lower -}}
  {{- if and .routes (has $protocol (list "tcp" "gateway")) -}}
    {{- fail (printf "forward %s: routes need protocol: http" .name) -}}
  {{- end -}}
  {{- if and (eq $protocol "gateway") (include "forward.exposedPort" .) (not (or (.options).tokenFile (.tls).clientCaFile)) -}}
    {{- fail (printf "forward %s: off loopback a gateway needs options.tokenFile, from one of extraVolumes, or tls.clientCaFile" .name) -}}
  {{- end -}}
  {{- if and (not $targets) (has $protocol (list "tcp" "http")) -}}
    {{- fail (printf "forward %s: give it a target" .name) -}}
  {{- end -}}
  {{- if eq $protocol "gateway" }}{{ include "forward.validateGateway" . }}{{ end -}}
  {{- include "forward.validateClusters" (dict "root" $ "forward" .) -}}
  {{- include "forward.validateRoutes" . -}}
  {{- if hasKey . "tls" }}{{ include "forward.validateListenerTls" (dict "forward" .name "tls" .tls "files" $.Values.files) }}{{ end -}}
  {{- range $targets -}}
    {{- if ne (len (compact (list .name .selector .url))) 1 -}}
      {{- fail (printf "forward %s: a target takes one of name, selector and url" $forward.name) -}}
    {{- end -}}
    {{- include "forward.validateCaFile" (dict "forward" $forward.name "path" (.tls).caFile "files" $.Values.files) -}}
    {{- $kind := (include "forward.kind" (.kind | default "service") | fromJson).kind -}}
    {{- $transport := .transport | default "auto" -}}
    {{- if and (eq $protocol "tcp") (or (eq $transport "proxy") (and (eq $kind "node") (ne $transport "direct"))) -}}
      {{- fail (printf "forward %s: its target is reached by /proxy, which carries only HTTP; set protocol: http" $forward.name) -}}
    {{- end -}}
    {{- $isHttps := or (eq (.scheme | default "") "https") (hasPrefix "https:" (.url | default "" | lower)) -}}
    {{- if and (hasKey . "tls") (or (not $isHttps) (eq $protocol "tcp") (eq $transport "proxy")) -}}
      {{- fail (printf "forward %s: tls needs protocol: http, scheme: https, and a transport other than proxy" $forward.name) -}}
    {{- end -}}
    {{- include "forward.validateCredentials" (dict "target" . "forward" $forward.name "protocol" $protocol "kind" $kind) -}}
    {{- $relay := ternary (get $.Values.clusters (toString .cluster) | default dict).relay $.Values.relay (not (empty .cluster)) -}}
    {{- if and (or (eq $kind "host") (eq $transport "relay")) (not $relay) -}}
      {{- fail (printf "forward %s needs a relay; install the chart forward-relay, and name its namespace in relay, or in its cluster's" $forward.name) -}}
    {{- end -}}
    {{- if and .url (omit . "url" "tls" "tokenFile" "transport") -}}
      {{- fail (printf "forward %s: a url is reached directly, and goes with tls and tokenFile alone" $forward.name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if and (not .Values.sidecar.enabled) (not (include "forward.exposed" . | fromJsonArray)) -}}
  {{- fail "every forward listens on loopback, where no other pod can reach it; write listen: \"0.0.0.0:PORT\" for those that the Service is to offer, or set sidecar.enabled" -}}
{{- end -}}
{{- end }}

{{/* Given a forward. */}}
{{- define "forward.validateGateway" -}}
{{- $options := .options | default dict -}}
{{- if .target -}}
  {{- fail (printf "forward %s: a gateway takes its target from each request; drop the target" .name) -}}
{{- end -}}
{{- if and (hasKey $options "allowNamespaces") (not $options.allowNamespaces) -}}
  {{- fail (printf "forward %s: allowNamespaces is empty; name some, or leave it out to allow all" .name) -}}
{{- end -}}
{{- if not (or (hasKey $options "allowClusters") (include "forward.allowsDefaultCluster" $options)) -}}
  {{- fail (printf "forward %s: with allowDefaultCluster off it would reach no cluster; set allowClusters" .name) -}}
{{- end -}}
{{- end }}

{{/* Given a forward. */}}
{{- define "forward.validateRoutes" -}}
{{- $taken := dict -}}
{{- range .routes -}}
  {{- if and .externalUrl (not (regexMatch "^(?i:https?)://[^@?#/]+(/[^?#]*)?$" .externalUrl)) -}}
    {{- fail (printf "forward %s: write externalUrl like https://shop.example.com/path" $.name) -}}
  {{- end -}}
  {{- $route := include "forward.route" . | fromJson -}}
  {{- if not (regexMatch "^((\\*\\.)?[a-z0-9_-]+(\\.[a-z0-9_-]+)*)?$" $route.host) -}}
    {{- fail (printf "forward %s: %q is not a host; write it with no scheme, port or path" $.name $route.host) -}}
  {{- end -}}
  {{- if regexMatch "^[^/]|[?#*]|//|/\\.\\.?(/|$)" $route.path -}}
    {{- fail (printf "forward %s: %q is not a plain prefix such as /api" $.name $route.path) -}}
  {{- end -}}
  {{- $key := print $route.host $route.path -}}
  {{- if hasKey $taken $key }}{{ fail (printf "forward %s: two routes take %s; change one" $.name $key) }}{{ end -}}
  {{- $_ := set $taken $key true -}}
{{- end -}}
{{- end }}

{{/* Given a forward: a JSON list of its own target and those of its routes. */}}
{{- define "forward.targets" -}}
{{- $targets := list (include "forward.ownTarget" . | fromJson) -}}
{{- range .routes }}{{ $targets = append $targets .target }}{{ end -}}
{{- compact $targets | toJson -}}
{{- end }}
