apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}
  {{- with .Values.jobAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      {{- /* With forward.enabled false, there is no such subchart. */}}
      {{- with .Subcharts.forward }}
      serviceAccountName: {{ include "forward.serviceAccountName" . }}
      initContainers:
        {{- include "forward.sidecar" . | nindent 8 }}
      volumes:
        {{- include "forward.volumes" . | nindent 8 }}
      hostAliases:
        {{- include "forward.hostAliases" . | nindent 8 }}
      securityContext:
        sysctls:
          {{- include "forward.sysctls" . | nindent 10 }}
      {{- end }}
      containers:
        - name: app
          # Any image would do. This one is at hand, and has Python.
          image: "{{ .Values.forward.image.repository }}:{{ .Values.forward.image.tag | default .Chart.Version }}"
          command:
            - python3
            - -c
            - from urllib.request import urlopen; print(urlopen({{ quote .Values.url }}).read().decode())
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
