{{/* Leaves room for the suffixes -users, -admin and -test. */}}
{{- define "forward-relay.fullname" -}}
{{- $full := ternary .Release.Name (printf "%s-relay" .Release.Name) (contains "relay" .Release.Name) -}}
{{- $full | replace "." "-" | trunc 57 | trimSuffix "-" -}}
{{- end }}

{{/* The pods' selector. Clients find the relay by the first label, so it cannot be overridden. */}}
{{- define "forward-relay.selectorLabels" -}}
app.kubernetes.io/name: forward-relay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "forward-relay.labels" -}}
{{- $labels := include "forward-relay.selectorLabels" . | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" .Chart.AppVersion -}}
{{- $_ = set $labels "app.kubernetes.io/managed-by" .Release.Service -}}
{{- $_ = set $labels "helm.sh/chart" (printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_") -}}
{{- merge $labels .Values.commonLabels | toYaml -}}
{{- end }}

{{/* An object's metadata, given the root context and a suffix for the name. */}}
{{- define "forward-relay.metadata" -}}
{{- $root := first . -}}
name: {{ print (include "forward-relay.fullname" $root) (last .) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "forward-relay.labels" $root | nindent 2 }}
{{- with $root.Values.commonAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Labels that opt out of service meshes. A mesh's proxy would let other pods reach the relay's loopback port. */}}
{{- define "forward-relay.meshLabels" -}}
sidecar.istio.io/inject: "false"
istio.io/dataplane-mode: none
kuma.io/sidecar-injection: disabled
{{- end }}

{{- define "forward-relay.meshAnnotations" -}}
linkerd.io/inject: disabled
consul.hashicorp.com/connect-inject: "false"
{{- end }}

{{/* What the relay's container and the test's have in common. */}}
{{- define "forward-relay.container" -}}
{{- $repository := required "set image.repository to where you pushed the image that `make image` builds" .Values.image.repository -}}
{{- if .Values.image.digest -}}
image: {{ printf "%s@%s" $repository .Values.image.digest | quote }}
{{- else -}}
image: {{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
{{- end }}

{{/* Given a map: those of its entries that are not empty. */}}
{{- define "forward-relay.settings" -}}
{{- range $key, $value := . }}
  {{- with $value }}
    {{- dict $key . | toYaml | nindent 0 }}
  {{- end }}
{{- end }}
{{- end }}
