{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "groupwise.name" . }}-ray
  labels:
    {{- include "groupwise.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "groupwise.selector" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [service]}
  policyTypes: [Ingress]
  ingress:
    # Ray, NCCL and gloo choose their own ports, and the last two have no authentication.
    - from:
        - podSelector:
            matchLabels:
              {{- include "groupwise.selector" . | nindent 14 }}
    {{- with .Values.networkPolicy.dashboardFrom }}
    - from: {{ toJson . }}
      ports: [{port: 8265}]
    {{- end }}
{{- if .Values.service.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "groupwise.name" . }}-api
  labels:
    {{- include "groupwise.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "groupwise.serviceSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      {{- with .Values.networkPolicy.serviceFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
