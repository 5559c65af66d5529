{{/* Whether a target is verified, and has credentials, by the rules of forward/model/plan.py. Not empty if so. */}}
{{- define "forward.isVerified" -}}
{{- $isHttpsHost := and (eq (.kind | default "" | lower) "host") (eq (.scheme | default "") "https") -}}
{{- if ternary (ne (toString (.tls).verify) "false") (or $isHttpsHost (hasPrefix "https:" (.url | default "" | lower))) (hasKey . "tls") }}yes{{ end -}}
{{- end }}

{{- define "forward.hasCredentials" -}}
{{- if or .tokenFile (.tls).certFile (.tls).secret }}yes{{ end -}}
{{- end }}

{{/* Given {forward, protocol, target, kind}. */}}
{{- define "forward.validateCredentials" -}}
{{- $target := .target -}}
{{- $transport := $target.transport | default "auto" -}}
{{- include "forward.validateKeyFiles" (dict "forward" .forward "paths" (list $target.tokenFile ($target.tls).certFile ($target.tls).keyFile)) -}}
{{- if and (include "forward.hasCredentials" $target) (or (eq .protocol "tcp") (eq $transport "proxy") (and (eq .kind "node") (eq $transport "auto"))) -}}
  {{- fail (printf "forward %s: credentials need protocol: http, and a transport other than proxy; for a node, direct" .forward) -}}
{{- end -}}
{{- if and $target.tokenFile (not (include "forward.isVerified" $target)) (or $target.url (eq .kind "host") (not (has $transport (list "auto" "portforward")))) -}}
  {{- fail (printf "forward %s: a token is sent only over port-forward or verified TLS" .forward) -}}
{{- end -}}
{{- end }}

{{/* Given {forward, tls, files}. */}}
{{- define "forward.validateListenerTls" -}}
{{- if or (eq (empty .tls.secret) (empty .tls.certFile)) (and .tls.secret .tls.keyFile) -}}
  {{- fail (printf "forward %s: tls takes either secret, or certFile and keyFile" .forward) -}}
{{- end -}}
{{- include "forward.validateKeyFiles" (dict "forward" .forward "paths" (list .tls.certFile .tls.keyFile)) -}}
{{- include "forward.validateCaFile" (dict "forward" .forward "path" .tls.clientCaFile "files" .files) -}}
{{- end }}

{{/* Given {forward, paths}. */}}
{{- define "forward.validateKeyFiles" -}}
{{- range compact .paths -}}
  {{- if or (not (isAbs .)) (hasPrefix "/etc/forward/" (clean .)) -}}
    {{- fail (printf "forward %s: keys and tokens stay out of the ConfigMap; use tls.secret, or mount a Secret with extraVolumes and give an absolute path" $.forward) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Given {forward, path, files}. */}}
{{- define "forward.validateCaFile" -}}
{{- $path := .path | default "/" | clean -}}
{{- if not (or (isAbs $path) (hasKey .files $path)) -}}
  {{- fail (printf "forward %s: there is no file %s; add it under files" .forward $path) -}}
{{- end -}}
{{- end }}
