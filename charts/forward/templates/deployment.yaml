{{- if not .Values.sidecar.enabled }}
{{- /* _upgrade.tpl says what these are for. */}}
{{- $uses := include "forward.uses" . | fromJsonArray }}
{{- $keeps := list }}
{{- range $key := include "forward.inUse" . | fromJsonArray }}
  {{- with and (not (has $key $uses)) (include "forward.liveObject" (dict "root" $ "key" $key)) }}
    {{- $keeps = append $keeps $key }}
---
{{ . }}
  {{- end }}
{{- end }}
{{- $annotations := dict "kube-forward/uses" (join " " $uses) "kube-forward/keeps" (join " " $keeps) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "forward.metadataWith" (dict "root" . "annotations" $annotations "labels" (include "forward.revisionLabels" . | fromYaml)) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  {{- $strategy := .Values.strategy | default dict }}
  strategy:
    {{- if eq ($strategy.type | default "") "Recreate" }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    {{- $rolling := dict "maxUnavailable" 0 "maxSurge" "25%" }}
    {{- range $key, $value := $strategy.rollingUpdate }}{{ $_ := set $rolling $key $value }}{{ end }}
    rollingUpdate: {{ toJson $rolling }}
    {{- end }}
  selector:
    matchLabels:
      {{- include "forward.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "forward.labels" . | fromYaml) (include "forward.revisionLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "forward.gracePeriod" . }}
      {{- $settings := include "forward.podSettings" . | fromYaml }}
      {{- with include "forward.hostAliases" . }}{{ $_ := set $settings "hostAliases" (fromYamlArray .) }}{{ end }}
      {{- $security := $settings.securityContext | default dict }}
      {{- $names := list }}
      {{- range $security.sysctls }}{{ $names = append $names .name }}{{ end }}
      {{- range include "forward.sysctls" . | fromYamlArray }}
        {{- if not (has .name $names) }}
          {{- $_ := set $settings "securityContext" (set $security "sysctls" (append ($security.sysctls | default list) .)) }}
        {{- end }}
      {{- end }}
      {{- toYaml $settings | nindent 6 }}
      containers:
        {{- include "forward.container" . | nindent 8 }}
      volumes:
        {{- include "forward.volumes" . | nindent 8 }}
{{- end }}
