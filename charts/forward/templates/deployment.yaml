{{- if not .Values.sidecar.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "forward.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "forward.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "forward.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- /* A running pod would see a new config a minute after its rights and its Service had changed. */}}
        {{- $checksum := dict "checksum/config" (include "forward.files" . | sha256sum) }}
        {{- merge $checksum .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "forward.serviceAccountName" . | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "forward.gracePeriod" . }}
      {{- $security := deepCopy .Values.podSecurityContext }}
      {{- range .Values.forwards }}
        {{- $port := regexFind "^([^u].*:|:)?[0-9]+$" (toString .listen) | regexFind "[0-9]+$" | atoi }}
        {{- if and $port (lt $port 1024) }}
          {{- $lowPorts := dict "name" "net.ipv4.ip_unprivileged_port_start" "value" "0" }}
          {{- $_ := set $security "sysctls" (append ($security.sysctls | default list) $lowPorts | uniq) }}
        {{- end }}
      {{- end }}
      {{- $settings := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
      {{- range $key, $value := set $settings "securityContext" $security }}
        {{- with $value }}
          {{- dict $key . | toYaml | nindent 6 }}
        {{- end }}
      {{- end }}
      containers:
        {{- include "forward.container" . | nindent 8 }}
      volumes:
        {{- include "forward.volumes" . | nindent 8 }}
{{- end }}
