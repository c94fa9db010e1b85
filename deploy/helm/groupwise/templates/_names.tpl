{{/* At most 38 characters, so that a RayJob's name with its digest stays within KubeRay's 47. */}}
{{- define "groupwise.name" -}}
{{- $name := .Release.Name -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" $name) -}}
{{- fail (printf "KubeRay needs a release name that starts with a letter and has no dots, not %s" $name) -}}
{{- end -}}
{{- if gt (len $name) 38 -}}
{{- $name = printf "%s-%s" (trunc 31 $name | trimAll "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* KubeRay ignores changes to a RayJob, so other values make another one, which resumes the run. */}}
{{- define "groupwise.jobName" -}}
{{- $used := omit .Values "service" "networkPolicy" "secrets" -}}
{{- printf "%s-%s" (include "groupwise.name" .) (list $used .Chart.Version | toJson | sha256sum | trunc 8) -}}
{{- end -}}

{{- define "groupwise.secretName" -}}
{{- .Values.secrets.existingSecret | default (printf "%s-tokens" (include "groupwise.name" .)) -}}
{{- end -}}

{{- define "groupwise.claimName" -}}
{{- .Values.storage.existingClaim | default (printf "%s-shared" (include "groupwise.name" .)) -}}
{{- end -}}

{{- define "groupwise.image" -}}
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote -}}
{{- end -}}

{{/* Not app.kubernetes.io/name, which KubeRay sets on its pods and selects them by. */}}
{{- define "groupwise.selector" -}}
app.kubernetes.io/part-of: groupwise
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "groupwise.serviceSelector" -}}
{{ include "groupwise.selector" . }}
app.kubernetes.io/component: service
{{- end -}}

{{- define "groupwise.labels" -}}
{{ include "groupwise.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "groupwise.rayLabels" -}}
{{ include "groupwise.labels" . }}
{{- with .Values.kueue.queue }}
kueue.x-k8s.io/queue-name: {{ . | quote }}
{{- end }}
{{- end -}}
