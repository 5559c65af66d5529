{{- if not .Values.sidecar.enabled }}
{{- $name := include "forward.fullname" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- /* Without the selector's labels, or the Service would send it traffic. */}}
    {{- merge (dict "kube-forward/test" $name) .Values.commonLabels | toYaml | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" }}
    {{- with $value }}
      {{- dict $key . | toYaml | nindent 2 }}
    {{- end }}
  {{- end }}
  containers:
    - name: request
      image: {{ include "forward.image" . | quote }}
      {{- with .Values.image.pullPolicy }}
      imagePullPolicy: {{ . }}
      {{- end }}
      command: [python3, -c, {{ .Files.Get "files/request.py" | toJson }}]
      args: {{ list $name .Values.test.path (include "forward.exposed" .) | toJson }}
      resources:
        {{- toYaml .Values.resources | nindent 8 }}
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
{{- end }}
