apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "forward.serviceAccountName" .Subcharts.forward }}
      initContainers:
        {{- include "forward.sidecar" .Subcharts.forward | nindent 8 }}
      containers:
        - name: app
          # Any image would do. This one is at hand, and has Python.
          image: {{ include "forward.image" .Subcharts.forward }}
          command:
            - python3
            - -c
            - from urllib.request import urlopen; print(urlopen("http://localhost:8080").read().decode())
          securityContext:
            {{- toYaml .Values.forward.securityContext | nindent 12 }}
      volumes:
        {{- include "forward.volumes" .Subcharts.forward | nindent 8 }}
