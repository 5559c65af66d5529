{{/* For a parent chart too: items for its pod's hostAliases, by the rules of forward/model/names.py. */}}
{{- define "forward.hostAliases" -}}
{{- $order := list -}}
{{- $names := dict -}}
{{- $addresses := dict -}}
{{- $origins := dict -}}
{{- range $forward := include "forward.forwards" . | fromJsonArray -}}
  {{- range $index, $name := include "forward.hostnames" . | fromJsonArray -}}
    {{- $address := include "forward.address" $forward -}}
    {{- $address = get (dict "0.0.0.0" "127.0.0.1" "::" "::1") $address | default $address -}}
    {{- if or (hasPrefix "unix:" (toString $forward.listen)) (not (regexMatch "^[0-9.]+$|:" $address)) -}}
      {{- fail (printf "forward %s: with hostnames, listen takes a port, or an IP address and a port" $forward.name) -}}
    {{- end -}}
    {{- if or (eq $name "localhost") (not (regexMatch "^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.|$))+$" $name)) (regexMatch "(^|\\.)[0-9]+$" $name) -}}
      {{- fail (printf "forward %s: %q is not a host name of its own; write it like db.data.svc" $forward.name $name) -}}
    {{- end -}}
    {{- $short := trimSuffix (print "." $forward.clusterDomain) $name -}}
    {{- if and (eq $index 0) (regexMatch "^[0-9]+$" (toString $forward.listen)) -}}
      {{- if ne (get $origins $address | default $short) $short -}}
        {{- fail (printf "forward %s: %s and %s both come to %s; give one an address in listen" $forward.name $short (get $origins $address) $address) -}}
      {{- end -}}
      {{- $_ := set $origins $address $short -}}
    {{- end -}}
    {{- range ternary (list $short (trimSuffix ".svc" $short) (print $short "." $forward.clusterDomain)) (list $name) (include "forward.isClusterName" $short | eq "true") -}}
      {{- if ne (get $addresses . | default $address) $address -}}
        {{- fail (printf "forward %s: %s would have two addresses; list the same name first in each forward" $forward.name .) -}}
      {{- end -}}
      {{- if eq . (include "forward.route" (dict "externalUrl" ($forward.target).url) | fromJson).host -}}
        {{- fail (printf "forward %s: %s is in hostnames, so its url would lead back to this forward" $forward.name .) -}}
      {{- end -}}
      {{- $_ := set $addresses . $address -}}
      {{- $_ = set $names $address (append (get $names $address | default list) . | uniq) -}}
    {{- end -}}
    {{- $order = append $order $address -}}
  {{- end -}}
{{- end -}}
{{- $aliases := list -}}
{{- range uniq $order }}{{ $aliases = append $aliases (dict "ip" . "hostnames" (get $names .)) }}{{ end -}}
{{- with $aliases }}{{ toYaml . }}{{ end -}}
{{- end }}

{{/* For a parent chart too: items for its pod's securityContext.sysctls. A port below 1024 needs one. */}}
{{- define "forward.sysctls" -}}
{{- $isNeeded := false -}}
{{- range include "forward.forwards" . | fromJsonArray -}}
  {{- with include "forward.port" . }}{{ $isNeeded = or $isNeeded (lt (atoi .) 1024) }}{{ end -}}
{{- end -}}
{{- if $isNeeded }}- {name: net.ipv4.ip_unprivileged_port_start, value: "0"}{{ end -}}
{{- end }}

{{/* Given a forward: a JSON list of its names, in lower case and with no final dot. */}}
{{- define "forward.hostnames" -}}
{{- $names := list -}}
{{- range .hostnames }}{{ $names = append $names (toString . | lower | trimSuffix ".") }}{{ end -}}
{{- toJson $names -}}
{{- end }}

{{/* Given a name without its cluster domain: not empty if it is a Service's DNS name. */}}
{{- define "forward.isClusterName" -}}
{{- regexMatch "^([^.]+\\.){2,3}svc$" . -}}
{{- end }}

{{/* Given a forward that listens on TCP: the host that it binds. */}}
{{- define "forward.address" -}}
{{- $listen := toString .listen | lower -}}
{{- if and .hostnames (regexMatch "^[0-9]+$" $listen) -}}
  {{- $hash := include "forward.hostnames" . | fromJsonArray | first | trimSuffix (print "." .clusterDomain) | sha256sum -}}
  {{- $bytes := list -}}
  {{- range list 0 2 4 }}{{ $bytes = append $bytes (substr . (add . 2 | int) $hash | print "0x" | int) }}{{ end -}}
  {{- printf "127.%d.%d.%d" (mod (index $bytes 0) 254 | add1) (index $bytes 1) (mod (index $bytes 2) 254 | add1) -}}
{{- else -}}
  {{- $host := regexReplaceAll ":?[0-9]+$" $listen "" | trimAll "[]" -}}
  {{- ternary "127.0.0.1" $host (has $host (list "" "localhost")) -}}
{{- end -}}
{{- end }}

{{/* Given a forward: its target as JSON, with what it leaves out taken from its first cluster DNS name. */}}
{{- define "forward.ownTarget" -}}
{{- $target := .target | default dict -}}
{{- $labels := list -}}
{{- range include "forward.hostnames" . | fromJsonArray | reverse -}}
  {{- $short := trimSuffix (print "." $.clusterDomain) . -}}
  {{- if include "forward.isClusterName" $short | eq "true" }}{{ $labels = $short | splitList "." | reverse }}{{ end -}}
{{- end -}}
{{- $kind := and $labels (include "forward.kind" ($target.kind | default "service") | fromJson).kind -}}
{{- if and $labels (not $target.url) (ne (.protocol | default "" | lower) "gateway") (not (has $kind (list "node" "host"))) -}}
  {{- $given := dict "namespace" (index $labels 1) "port" (include "forward.port" . | atoi) -}}
  {{- if not (or $target.name $target.selector) -}}
    {{- $_ := set $given "name" (ternary (last $labels) (index $labels 2) (eq $kind "pod")) -}}
  {{- end -}}
  {{- if and (ne $kind "pod") (eq (len $labels) 4) }}{{ $_ := set $given "hostname" (last $labels) }}{{ end -}}
  {{- $target = merge (deepCopy $target) $given -}}
{{- end -}}
{{- toJson $target -}}
{{- end }}
