apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "forward-relay.metadata" (list . "-users") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- /* Port-forward over WebSocket needs the verb `get`. */}}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [create, get]}
{{- with .Values.users }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "forward-relay.metadata" (list $ "-users") | nindent 2 }}
roleRef:
  {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ printf "%s-users" (include "forward-relay.fullname" $) | quote }}}
subjects:
  {{- toYaml . | nindent 2 }}
{{- end }}
