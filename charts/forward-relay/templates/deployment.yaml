{{- if not .Values.allow }}
  {{- fail "set allow to what the relay may connect to, as in --set 'allow={10.20.30.0/24:5432}'" }}
{{- end }}
{{- $port := int .Values.admin.port }}
{{- $args := list "relay" (printf "--admin=[$(POD_IP)]:%d" $port) }}
{{- $args = append $args (printf "--resume-timeout=%v" .Values.resumeTimeout) }}
{{- $args = append $args (printf "--drain-timeout=%d" (int .Values.drainSeconds)) }}
{{- range .Values.allow }}{{ $args = append $args (printf "--allow=%s" .) }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "forward-relay.metadata" (list . "") | nindent 2 }}
spec:
  replicas: {{ int .Values.replicaCount }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "forward-relay.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels := include "forward-relay.labels" . | fromYaml }}
        {{- merge (include "forward-relay.meshLabels" . | fromYaml) $labels .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $annotations := include "forward-relay.meshAnnotations" . | fromYaml }}
        {{- merge $annotations .Values.podAnnotations .Values.commonAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 5 }}
      {{- $settings := pick .Values "imagePullSecrets" "hostAliases" "dnsConfig" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
      {{- include "forward-relay.settings" (set $settings "securityContext" .Values.podSecurityContext) | nindent 6 }}
      containers:
        - name: relay
          {{- include "forward-relay.container" . | nindent 10 }}
          args: {{ concat $args .Values.extraArgs | toJson }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: relay, containerPort: 9099}
            - {name: relay-admin, containerPort: {{ $port }}}
          startupProbe:
            {httpGet: {path: /livez, port: {{ $port }}}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 60}
          {{- /* A restart resets every connection, so a relay that is only busy gets a minute. */}}
          livenessProbe:
            {httpGet: {path: /livez, port: {{ $port }}}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe:
            {httpGet: {path: /readyz, port: {{ $port }}}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 3}
