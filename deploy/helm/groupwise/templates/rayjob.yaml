{{- if eq .Values.mode "job" }}
{{- $job := .Values.job }}
{{- if not $job.config }}
{{- fail "mode: job needs a training config; add --set-file job.config=config.yaml" }}
{{- end }}
{{- $text := kindIs "string" $job.config | ternary $job.config (toYaml $job.config) }}
{{- $config := fromYaml $text }}
{{- with $config.Error }}
{{- fail (printf "job.config is not a YAML mapping (use --set-file to give a file): %s" .) }}
{{- end }}
{{- if and (eq (toString (dig "colocate" "" ($config.rollout | default dict))) "true") (include "groupwise.roles" . | fromJson).rollout }}
{{- fail "job.config: with rollout.colocate the learner pods sample too; set rollout.replicas to 0, without maxReplicas" }}
{{- end }}
{{- $output := toString ($config.output_dir | default "") }}
{{- if contains "://" $output }}
{{- fail "job.config: output_dir must be a folder; for object storage, set checkpoint.remote" }}
{{- end }}
{{- $inside := hasPrefix (printf "%s/" .Values.storage.mountPath) $output }}
{{- range .Values.volumeMounts }}{{ $inside = or $inside (hasPrefix .mountPath $output) }}{{ end }}
{{- if and (regexMatch "^(/|~|\\.\\.)" $output) (not $inside) }}
{{- fail (printf "job.config: output_dir %s is not on the shared volume; give a plain name" $output) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "groupwise.jobName" . }}
  labels:
    {{- include "groupwise.labels" . | nindent 4 }}
data: {{ merge (dict "config.yaml" $text) $job.files | toJson }}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ include "groupwise.jobName" . }}
  labels:
    {{- include "groupwise.rayLabels" . | nindent 4 }}
spec:
  entrypoint: groupwise train /etc/groupwise/config.yaml
    {{- if not $output }} output_dir={{ .Release.Name }}{{ end }}
    {{- if $job.allowChanges }} --allow-changes{{ end }}
  backoffLimit: {{ int $job.backoffLimit }}
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: {{ int $job.ttlSecondsAfterFinished }}
  submitterPodTemplate:
    metadata:
      labels:
        {{- include "groupwise.selector" . | nindent 8 }}
        app.kubernetes.io/component: submitter
    spec:
      {{- include "groupwise.podBasics" (list . .Values.head) | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: submitter
          {{- include "groupwise.containerBasics" . | nindent 10 }}
          securityContext: {{ include "groupwise.unprivileged" . }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    {{- include "groupwise.cluster" . | nindent 4 }}
{{- end }}
