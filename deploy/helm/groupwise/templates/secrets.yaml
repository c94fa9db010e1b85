{{- $name := include "groupwise.name" . }}
{{- if not .Values.secrets.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "groupwise.secretName" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "groupwise.secretName" . }}
  labels:
    {{- include "groupwise.labels" . | nindent 4 }}
data:
  {{- range list "auth_token" "api_token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- $hub := .Values.secrets.huggingFace }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (printf "%s-hub" $name)).data | default dict }}
{{- $token := trim $hub.token | b64enc | default (get $kept $hub.key) }}
{{- if and $token (not $hub.existingSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-hub
  labels:
    {{- include "groupwise.labels" . | nindent 4 }}
data:
  {{ $hub.key | quote }}: {{ $token | quote }}
{{- end }}
