{{/* Not empty if any group may grow. */}}
{{- define "groupwise.autoscales" -}}
{{- range list .Values.learner .Values.rollout .Values.reward -}}
{{- if gt (int .maxReplicas) (int .replicas) }}yes{{ end -}}
{{- end -}}
{{- end -}}

{{/* JSON: the roles of each worker group. Without rollout pods, the learner pods sample too. */}}
{{- define "groupwise.roles" -}}
{{- if or .Values.rollout.replicas .Values.rollout.maxReplicas -}}
{"learner": ["learner"], "rollout": ["rollout"], "reward": ["reward"]}
{{- else -}}
{"learner": ["learner", "rollout"], "reward": ["reward"]}
{{- end -}}
{{- end -}}

{{/* The autoscaler's limits, which Ray does not pass on to a job. */}}
{{- define "groupwise.maxNodes" -}}
{{- $kinds := list -}}
{{- $roles := include "groupwise.roles" . | fromJson -}}
{{- range $name := list "learner" "rollout" "reward" -}}
{{- with get $roles $name -}}
{{- $group := get $.Values $name -}}
{{- $resources := dict "CPU" (int $group.cpus) "GPU" (int $group.gpus) -}}
{{- range . }}{{ $_ := set $resources (printf "groupwise_%s" .) 1 }}{{ end -}}
{{- $kinds = append $kinds (dict "count" (max $group.replicas ($group.maxReplicas | default 0)) "resources" $resources "memory_gib" (int $group.memoryGiB)) -}}
{{- end -}}
{{- end -}}
{{ toJson $kinds }}
{{- end -}}

{{- define "groupwise.objectStore" -}}
object-store-memory: {{ mul .shmGiB 536870912 | quote }}
{{- end -}}

{{/* The spec of a RayCluster, standing or a RayJob's. */}}
{{- define "groupwise.cluster" -}}
rayVersion: {{ .Values.rayVersion | quote }}
authOptions:
  mode: token
  secretName: {{ include "groupwise.secretName" . | quote }}
{{- if include "groupwise.autoscales" . }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: 300
  securityContext: {{ include "groupwise.unprivileged" . }}
{{- end }}
headGroupSpec:
  rayStartParams:
    num-cpus: "0"
    num-gpus: "0"
    dashboard-host: 0.0.0.0
    {{ include "groupwise.objectStore" .Values.head }}
  template:
    {{- include "groupwise.rayPod" (list . "head") | nindent 4 }}
workerGroupSpecs:
  {{- $roles := include "groupwise.roles" . | fromJson }}
  {{- range $name := list "learner" "rollout" "reward" }}
  {{- with get $roles $name }}
  {{- $group := get $.Values $name }}
  {{- $resources := list }}
  {{- range . }}{{ $resources = append $resources (printf `\"groupwise_%s\": 1` .) }}{{ end }}
  {{- $most := hasKey $group "maxReplicas" | ternary $group.maxReplicas $group.replicas | int }}
  {{- if or (lt $most (int $group.replicas)) (eq $most 0) }}
  {{- fail (printf "%s needs replicas above 0, or maxReplicas above replicas" $name) }}
  {{- end }}
  - groupName: {{ $name }}
    replicas: {{ int $group.replicas }}
    minReplicas: {{ int $group.replicas }}
    maxReplicas: {{ $most }}
    rayStartParams:
      num-cpus: {{ int $group.cpus | quote }}
      num-gpus: {{ int $group.gpus | quote }}
      resources: '"{ {{- join ", " $resources -}} }"'
      {{ include "groupwise.objectStore" $group }}
    template:
      {{- include "groupwise.rayPod" (list $ $name) | nindent 6 }}
  {{- end }}
  {{- end }}
{{- end -}}
