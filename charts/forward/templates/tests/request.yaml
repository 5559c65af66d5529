{{- /*
`helm template` prints hooks too, and kubectl would run the test at once, and then fail to update its pod.
So by default it is rendered only where Helm sees a cluster. With a cluster, `lookup` returns an object even for an empty list.
*/}}
{{- $isWanted := .Values.test.enabled }}
{{- if not (or (kindIs "bool" $isWanted) .Values.sidecar.enabled) }}{{ $isWanted = lookup "apps/v1" "Deployment" .Release.Namespace "" }}{{ end }}
{{- if and $isWanted (not .Values.sidecar.enabled) }}
{{- $name := include "forward.fullname" . }}
{{- /* Leave out the selector's labels, or the Service would send traffic to the test pod. */}}
{{- $labels := merge (dict "kube-forward/test" $name) .Values.commonLabels .Values.podLabels }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- omit $labels "app.kubernetes.io/name" "app.kubernetes.io/instance" | toYaml | nindent 4 }}
  annotations:
    {{- merge $hook (.Values.commonAnnotations | default dict) | toYaml | nindent 4 }}
spec:
  restartPolicy: Never
  {{- /* It has the account, the config and the Secrets of the Deployment's pods, to open tunnels as they would. */}}
  {{- omit (include "forward.podSettings" . | fromYaml) "affinity" "topologySpreadConstraints" | toYaml | nindent 2 }}
  containers:
    - name: request
      command: [python3, -c, {{ .Files.Get "files/request.py" | toJson }}]
      args: {{ concat (list $name .Values.test.path (include "forward.exposed" .)) .Values.extraArgs | toJson }}
      {{- $container := include "forward.container" . | fromYamlArray | first }}
      {{- pick $container "image" "imagePullPolicy" "env" "resources" "securityContext" "volumeMounts" | toYaml | nindent 6 }}
  volumes:
    {{- include "forward.volumes" . | nindent 4 }}
{{- end }}
