{{- if eq .Values.mode "cluster" }}
{{- if or .Values.job.config .Values.job.files }}
{{- fail "job.config and job.files are used only with mode: job" }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "groupwise.name" . }}
  labels:
    {{- include "groupwise.rayLabels" . | nindent 4 }}
spec:
  upgradeStrategy: {type: Recreate}
  {{- include "groupwise.cluster" . | nindent 2 }}
{{- end }}
