{{- $policy := .Values.networkPolicy }}
{{- $isChosen := kindIs "bool" $policy.enabled }}
{{- if and (or $policy.enabled (not $isChosen)) (not .Values.sidecar.enabled) }}
{{- $name := include "forward.fullname" . }}
{{- /* A dry run and helm diff see no cluster. So the policy counts as missing only if the Deployment can be found. */}}
{{- if and .Release.IsUpgrade (not $isChosen) (lookup "apps/v1" "Deployment" .Release.Namespace $name) (not (lookup "networking.k8s.io/v1" "NetworkPolicy" .Release.Namespace $name)) }}
  {{- fail (printf "this upgrade would add the NetworkPolicy %s, which cuts off clients outside the namespace %s. Choose: set networkPolicy.enabled=true, and list any such clients in networkPolicy.from; or set networkPolicy.enabled=false, so that every pod of the cluster can still use the forwards" $name .Release.Namespace) }}
{{- end }}

{{- /* A port stays open if it checks its clients itself, or if it is published. A `from` holds for every port. */}}
{{- $hasFrom := kindIs "slice" $policy.from }}
{{- $open := list }}
{{- $limited := list }}
{{- range $forward := include "forward.forwards" . | fromJsonArray }}
  {{- $isGuarded := or (and (eq (.protocol | default "tcp" | lower) "gateway") (.options).tokenFile) (.tls).clientCaFile }}
  {{- $isPublished := has $.Values.service.type (list "NodePort" "LoadBalancer") }}
  {{- range .routes }}{{ $isPublished = or $isPublished .externalUrl }}{{ end }}
  {{- with include "forward.exposedPort" $forward }}
    {{- if and (or $isGuarded $isPublished) (not $hasFrom) }}
      {{- $open = append $open (dict "port" (atoi .)) }}
    {{- else }}
      {{- $limited = append $limited (dict "port" (atoi .)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $admin := dict "port" (int .Values.admin.port) }}
{{- if not (kindIs "slice" $policy.metricsFrom) }}{{ $open = append $open $admin }}{{ end }}

{{- /* In a rule, an empty list of ports or of clients means all of them, so none is ever written. */}}
{{- $testPod := dict "podSelector" (dict "matchLabels" (dict "kube-forward/test" $name)) }}
{{- $clients := ternary (prepend ($policy.from | default list) $testPod) (list (dict "podSelector" dict)) $hasFrom }}
{{- $rules := list }}
{{- with $limited }}{{ $rules = append $rules (dict "from" $clients "ports" .) }}{{ end }}
{{- with $policy.metricsFrom }}{{ $rules = append $rules (dict "from" . "ports" (list $admin)) }}{{ end }}
{{- with $open }}{{ $rules = append $rules (dict "ports" .) }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "forward.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "forward.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- toYaml $rules | nindent 4 }}
{{- end }}
