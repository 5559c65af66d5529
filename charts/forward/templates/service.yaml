{{- if not .Values.sidecar.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "forward.metadataWith" (dict "root" . "annotations" .Values.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  {{- if ne $.Values.service.type "LoadBalancer" }}{{ fail "service.loadBalancerSourceRanges needs service.type: LoadBalancer" }}{{ end }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector:
    {{- include "forward.selectorLabels" . | nindent 4 }}
  ports:
    {{- range include "forward.exposed" . | fromJsonArray }}
    - {name: {{ quote .name }}, port: {{ int .port }}, targetPort: {{ int .port }}}
    {{- end }}
{{- end }}
