{{/* A target's TLS and credentials, by the rules of forward/model/plan.py. These two are not empty if true. */}}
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
{{- range compact (list $target.tokenFile ($target.tls).certFile ($target.tls).keyFile) -}}
  {{- if or (not (isAbs .)) (hasPrefix "/etc/forward/" (clean .)) -}}
    {{- fail (printf "forward %s: keys and tokens stay out of the ConfigMap; use tls.secret, or mount a Secret with extraVolumes and give an absolute path" $.forward) -}}
  {{- end -}}
{{- end -}}
{{- if and (include "forward.hasCredentials" $target) (or (eq .protocol "tcp") (eq $transport "proxy") (and (eq .kind "node") (eq $transport "auto"))) -}}
  {{- fail (printf "forward %s: credentials need protocol: http, and a transport other than proxy; for a node, direct" .forward) -}}
{{- end -}}
{{- if and $target.tokenFile (not (include "forward.isVerified" $target)) (or $target.url (eq .kind "host") (not (has $transport (list "auto" "portforward")))) -}}
  {{- fail (printf "forward %s: a token is sent only over port-forward or verified TLS" .forward) -}}
{{- end -}}
{{- end }}
