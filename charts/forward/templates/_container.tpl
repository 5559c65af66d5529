{{/* For a parent chart: items for its pod's initContainers. `forward inject` makes the same. */}}
{{- define "forward.sidecar" -}}
{{- if not .Values.sidecar.enabled }}{{ fail "to include forward.sidecar, set the forward chart's sidecar.enabled" }}{{ end -}}
{{- with .Values.extraInitContainers }}{{ toYaml . }}
{{ end -}}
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
  {{- $env := deepCopy .Values.extraEnv }}
  {{- range $env }}
    {{- with (.valueFrom).secretKeyRef }}{{ $_ := set . "name" (tpl .name $) }}{{ end }}
  {{- end }}
  {{- with concat (include "forward.proxyEnv" . | fromJsonArray) $env }}
  env:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- $port := int .Values.admin.port }}
  ports:
    - {name: forward-admin, containerPort: {{ $port }}}
  startupProbe:
    {{- include "forward.probeAction" (list . "/startup") | nindent 4 }}
    periodSeconds: 1
    timeoutSeconds: 5
    failureThreshold: 60
  livenessProbe:
    {{- include "forward.probeAction" (list . "/livez") | nindent 4 }}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 3
  readinessProbe:
    {httpGet: {path: /readyz, port: {{ $port }}}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 3}
  resources:
    {{- toYaml .Values.resources | nindent 4 }}
  {{- $security := deepCopy .Values.securityContext }}
  {{- if and (eq (toString .Values.podSecurityContext.runAsUser) "0") (not (hasKey $security "runAsUser")) }}
    {{- /* Run as the image's user, since the one inherited from the pod would fail runAsNonRoot. */}}
    {{- $_ := set $security "runAsUser" 65532 }}
  {{- end }}
  securityContext:
    {{- toYaml $security | nindent 4 }}
  volumeMounts:
    - {name: forward-config, mountPath: /etc/forward, readOnly: true}
    {{- if include "forward.needsToken" . }}
    - {name: forward-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
    {{- end }}
    {{- range $index, $name := keys .Values.clusters | sortAlpha }}
    - {name: forward-secret-{{ $index }}, mountPath: /etc/forward-clusters/{{ $name }}, readOnly: true}
    {{- end }}
    {{- with .Values.extraVolumeMounts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* An exec probe, since Istio redirects every other kind of probe to its agent, which may start after all init containers. */}}
{{- define "forward.probeAction" -}}
{{- $script := list
  `import socket, sys; sys.tracebacklimit = 0; _, port, path = sys.argv`
  `admin = socket.socket(); admin.connect(("127.0.0.1", int(port)))`
  `admin.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())`
  `sys.exit(admin.makefile("rb").read().split()[1] != b"200")` | join "; " -}}
exec: {command: {{ list "python3" "-ISc" $script (toString (int (first .).Values.admin.port)) (last .) | toJson }}}
{{- end }}

{{/* For a parent chart too: items for its pod's volumes. None uses subPath, which would never update. */}}
{{- define "forward.volumes" -}}
- name: forward-config
  configMap: {name: {{ include "forward.revisionName" . | quote }}}
{{- if include "forward.needsToken" . }}
- name: forward-token
  projected:
    sources:
      {{- /* The lifetime of an automounted token. The apiserver extends only those, and a terminating pod cannot renew its token. */}}
      - serviceAccountToken: {path: token, expirationSeconds: 3607}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
      - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- end }}
{{- range $index, $name := keys .Values.clusters | sortAlpha }}
- name: forward-secret-{{ $index }}
  secret:
    secretName: {{ tpl (get $.Values.clusters $name).secretName $ | quote }}
    {{- if or (not $.Values.sidecar.enabled) (gt (len $.Values.clusters) 1) }}
    {{- /* One cluster's missing Secret must not keep the pod from the others. The kubelet fills the volume once it appears. */}}
    optional: true
    {{- end }}
{{- end }}
{{- range deepCopy .Values.extraVolumes }}
{{- with .secret }}{{ $_ := set . "secretName" (tpl .secretName $) }}{{ end }}
{{ list . | toYaml }}
{{- end }}
{{- end }}

{{/* What the Deployment's pods and the test's have in common. */}}
{{- define "forward.podSettings" -}}
serviceAccountName: {{ include "forward.serviceAccountName" . | quote }}
automountServiceAccountToken: false
{{- $settings := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" | deepCopy }}
{{- range $settings.imagePullSecrets }}{{ $_ := set . "name" (tpl .name $) }}{{ end }}
{{- $_ := set $settings "initContainers" .Values.extraInitContainers }}
{{- range $key, $value := set $settings "securityContext" .Values.podSecurityContext }}
  {{- with $value }}
{{ dict $key . | toYaml }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The proxy variables in upper and lower case, since programs differ in which they read. The kubelet would expand $(NAME) in a value. */}}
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
