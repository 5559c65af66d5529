{{/* For a parent chart: an item for its pod's initContainers. `forward inject` makes the same. */}}
{{- define "forward.sidecar" -}}
{{- if not .Values.sidecar.enabled }}{{ fail "to include forward.sidecar, set the forward chart's sidecar.enabled" }}{{ end -}}
{{ include "forward.container" . }}
  restartPolicy: Always
{{- end }}

{{- define "forward.container" -}}
- name: forward
  image: {{ include "forward.image" . | quote }}
  {{- with .Values.image.pullPolicy }}
  imagePullPolicy: {{ . }}
  {{- end }}
  args: {{ concat (list "run" "-f" "/etc/forward/forward.yaml") .Values.extraArgs | toJson }}
  {{- with concat (include "forward.proxyEnv" . | fromJsonArray) .Values.extraEnv }}
  env:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- $port := int .Values.admin.port }}
  ports:
    - {name: forward-admin, containerPort: {{ $port }}}
  startupProbe:
    {httpGet: {path: /startup, port: {{ $port }}}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 60}
  livenessProbe:
    {httpGet: {path: /livez, port: {{ $port }}}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 3}
  readinessProbe:
    {httpGet: {path: /readyz, port: {{ $port }}}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 3}
  resources:
    {{- toYaml .Values.resources | nindent 4 }}
  securityContext:
    {{- toYaml .Values.securityContext | nindent 4 }}
  volumeMounts:
    - {name: forward-config, mountPath: /etc/forward, readOnly: true}
    {{- if include "forward.rights" . | fromJsonArray }}
    - {name: forward-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
    {{- end }}
    {{- range $index, $name := keys .Values.clusters | sortAlpha }}
    - {name: forward-secret-{{ $index }}, mountPath: /etc/forward-clusters/{{ $name }}, readOnly: true}
    {{- end }}
    {{- with .Values.extraVolumeMounts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* For a parent chart too: items for its pod's volumes. None uses subPath, which would never update. */}}
{{- define "forward.volumes" -}}
- name: forward-config
  configMap: {name: {{ include "forward.fullname" . | quote }}}
{{- if include "forward.rights" . | fromJsonArray }}
- name: forward-token
  projected:
    sources:
      - serviceAccountToken: {path: token, expirationSeconds: 3600}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
      - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- end }}
{{- range $index, $name := keys .Values.clusters | sortAlpha }}
- name: forward-secret-{{ $index }}
  secret: {secretName: {{ (get $.Values.clusters $name).secretName | quote }}}
{{- end }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Both cases, as programs differ in which they read. The kubelet would expand $(NAME) in a value. */}}
{{- define "forward.proxyEnv" -}}
{{- $env := list -}}
{{- $values := dict "HTTP_PROXY" .Values.proxy.http "HTTPS_PROXY" .Values.proxy.https "NO_PROXY" .Values.proxy.noProxy -}}
{{- range $name := list "HTTP_PROXY" "HTTPS_PROXY" "NO_PROXY" -}}
  {{- $value := get $values $name -}}
  {{- range $value | empty | ternary list (list $name (lower $name)) -}}
    {{- $env = append $env (dict "name" . "value" (replace "$" "$$" $value)) -}}
  {{- end -}}
{{- end -}}
{{- toJson $env -}}
{{- end }}
