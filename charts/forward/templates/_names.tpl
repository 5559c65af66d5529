{{- define "forward.name" -}}
{{- .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* Leaves room for the suffixes -metrics and -test. */}}
{{- define "forward.fullname" -}}
{{- $name := include "forward.name" . -}}
{{- $full := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{- .Values.fullnameOverride | default $full | replace "." "-" | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "forward.selectorLabels" -}}
app.kubernetes.io/name: {{ include "forward.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "forward.labels" -}}
{{- $labels := include "forward.selectorLabels" . | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" .Chart.AppVersion -}}
{{- $_ = set $labels "app.kubernetes.io/managed-by" .Release.Service -}}
{{- $_ = set $labels "helm.sh/chart" (printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_") -}}
{{- merge $labels (.Values.commonLabels | default dict) | toYaml -}}
{{- end }}

{{- define "forward.metadata" -}}
{{- include "forward.metadataWith" (dict "root" .) -}}
{{- end }}

{{/* Given {root} and any of {name, namespace, labels, annotations}. The namespace "" is for a cluster-scoped object. */}}
{{- define "forward.metadataWith" -}}
name: {{ .name | default (include "forward.fullname" .root) | quote }}
{{- with ternary .namespace .root.Release.Namespace (hasKey . "namespace") }}
namespace: {{ quote . }}
{{- end }}
labels:
  {{- merge (include "forward.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- with mergeOverwrite (dict) (.root.Values.commonAnnotations | default dict) (.annotations | default dict) }}
annotations:
  {{- range $key, $value := . }}
  {{ quote $key }}: {{ toString $value | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* For a parent chart too: the account that holds the rights. */}}
{{- define "forward.serviceAccountName" -}}
{{- $fallback := ternary (include "forward.fullname" .) "default" .Values.serviceAccount.create -}}
{{- tpl .Values.serviceAccount.name . | default $fallback -}}
{{- end }}

{{- define "forward.image" -}}
{{- $repository := required "set image.repository to where you pushed the image that `make image` builds" .Values.image.repository -}}
{{- if .Values.image.digest -}}
{{- printf "%s@%s" $repository .Values.image.digest -}}
{{- else -}}
{{- printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) -}}
{{- end -}}
{{- end }}
