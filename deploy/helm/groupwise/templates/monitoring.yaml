{{- $service := .Values.service }}
{{- if and $service.enabled $service.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "groupwise.name" . }}-api
  labels: {{ merge (include "groupwise.labels" . | fromYaml) $service.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "groupwise.serviceSelector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $service.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "groupwise.secretName" . | quote }}, key: api_token}
{{- end }}
{{- if $service.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "groupwise.name" . }}-dashboard
  labels:
    {{- include "groupwise.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  groupwise.json: {{ .Files.Get "dashboards/groupwise.json" | toJson }}
{{- end }}
