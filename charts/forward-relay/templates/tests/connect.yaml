{{- /*
`helm template` prints hooks too, and kubectl would run the test at once, and then fail to update its pod.
So by default it is rendered only where Helm sees a cluster. With a cluster, `lookup` returns an object even for an empty list.
*/}}
{{- $isWanted := .Values.test.enabled }}
{{- if not (kindIs "bool" $isWanted) }}{{ $isWanted = lookup "apps/v1" "Deployment" .Release.Namespace "" }}{{ end }}
{{- if $isWanted }}
{{- /* The relay's port is on its own loopback, so the test goes as a user does: by port-forward, with the users' Role. */}}
{{- $name := printf "%s-test" (include "forward-relay.fullname" .) }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $annotations := merge $hook (include "forward-relay.meshAnnotations" . | fromYaml) .Values.commonAnnotations }}
{{- /* Leave out the selector's labels, or clients would mistake the test pod for a relay. */}}
{{- $labels := merge (include "forward-relay.meshLabels" . | fromYaml) .Values.commonLabels }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels "annotations" $annotations }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- toYaml $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ printf "%s-users" (include "forward-relay.fullname" .) | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name | quote }}, namespace: {{ .Release.Namespace | quote }}}
---
{{- $_ := set $annotations "helm.sh/hook-weight" "1" }}
apiVersion: v1
kind: Pod
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name | quote }}
  {{- $settings := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" }}
  {{- include "forward-relay.settings" (set $settings "securityContext" .Values.podSecurityContext) | nindent 2 }}
  containers:
    - name: connect
      {{- include "forward-relay.container" . | nindent 6 }}
      command: [python3, -c, {{ .Files.Get "files/connect.py" | toJson }}]
      args: {{ prepend .Values.test.destinations .Release.Namespace | toJson }}
{{- end }}
