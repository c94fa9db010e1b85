{{/* What all pods share. Takes (list $ values-with-scheduling-keys). */}}
{{- define "groupwise.podBasics" -}}
{{- $values := (first .).Values -}}
{{/* With links on, a Service named vllm would set VLLM_PORT to a URL. */ -}}
enableServiceLinks: false
securityContext: {{ toJson $values.podSecurityContext }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- with pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "groupwise.containerBasics" -}}
image: {{ include "groupwise.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "groupwise.unprivileged" -}}
{allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end -}}

{{/* A Ray pod's template. Takes (list $ role). */}}
{{- define "groupwise.rayPod" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $role := last . -}}
{{- $group := get $values $role -}}
{{- $rdma := and $values.rdma.enabled (has $role (list "learner" "rollout")) -}}
{{- $hub := $values.secrets.huggingFace -}}
{{- if ge (int $group.shmGiB) (int $group.memoryGiB) -}}
{{- fail (printf "%s.memoryGiB includes %s.shmGiB, and has to be larger" $role $role) -}}
{{- end -}}
metadata:
  labels:
    {{- include "groupwise.selector" $root | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  {{- with $group.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- include "groupwise.podBasics" (list $root $group) | nindent 2 }}
  {{- with $group.runtimeClassName }}
  runtimeClassName: {{ . | quote }}
  {{- end }}
  {{- if or (ne $role "head") (not (include "groupwise.autoscales" $root)) }}
  automountServiceAccountToken: false
  {{- end }}
  terminationGracePeriodSeconds: {{ int $group.gracePeriodSeconds }}
  containers:
    - name: ray
      {{- include "groupwise.containerBasics" $root | nindent 6 }}
      {{- /* Kubernetes gives an added capability to root alone. */}}
      {{- if and $rdma (eq (toString $values.podSecurityContext.runAsUser) "0") }}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: [IPC_LOCK]}}
      {{- else }}
      securityContext: {{ include "groupwise.unprivileged" . }}
      {{- end }}
      resources:
        limits:
          cpu: {{ int $group.cpus | quote }}
          memory: {{ int $group.memoryGiB }}Gi
          {{- with $group.gpus }}
          {{ $values.gpuResource }}: {{ int . | quote }}
          {{- end }}
          {{- if $rdma }}
          {{ $values.rdma.resource }}: {{ int $values.rdma.count | quote }}
          {{- end }}
      {{- $env := dict
        "GROUPWISE_RUNS_DIR" $values.storage.mountPath
        "HF_HOME" (printf "%s/.cache/huggingface" $values.storage.mountPath)
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" (sub $group.gracePeriodSeconds 10)
        "RAY_JOB_STOP_WAIT_TIME_S" $values.head.gracePeriodSeconds
        "RAY_process_group_cleanup_enabled" "true"
        "RAY_USAGE_STATS_ENABLED" "0"
        "VLLM_NO_USAGE_STATS" "1"
        "NCCL_IB_DISABLE" (ternary "0" "1" $values.rdma.enabled)
      }}
      {{- /* A CUDA image otherwise shows a pod that asked for no GPU all of its node's. */}}
      {{- if not $group.gpus }}{{ $_ := set $env "NVIDIA_VISIBLE_DEVICES" "void" }}{{ end }}
      {{- if and (eq $role "head") (include "groupwise.autoscales" $root) }}
      {{- $_ := set $env "GROUPWISE_MAX_NODES" (include "groupwise.maxNodes" $root) }}
      {{- end }}
      {{- /* Only the head has the driver, which alone talks to the storage. */}}
      {{- $storage := eq $role "head" | ternary ($values.checkpoint | default dict) dict }}
      {{- with $storage.remote }}{{ $_ := set $env "GROUPWISE_REMOTE_DIR" . }}{{ end }}
      {{- range $name, $value := $values.nccl.env }}{{ $_ := set $env $name $value }}{{ end }}
      {{- $entries := dict "HF_TOKEN" (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" (dict
        "name" ($hub.existingSecret | default (printf "%s-hub" (include "groupwise.name" $root)))
        "key" $hub.key
        "optional" (not $hub.existingSecret)
      ))) }}
      {{- range $name, $value := $env }}
      {{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
      {{- $_ := set $entries $name (dict "name" $name "value" $text) }}
      {{- end }}
      {{- $own := concat $values.env ($group.env | default list) }}
      {{- range $own }}{{ $_ := set $entries .name . }}{{ end }}
      env:
        {{- range $entries }}
        - {{ toJson . }}
        {{- end }}
      {{- $envFrom := $values.envFrom }}
      {{- with $storage.existingSecret }}{{ $envFrom = append $envFrom (dict "secretRef" (dict "name" .)) }}{{ end }}
      {{- with $envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      volumeMounts:
        - {name: shared, mountPath: {{ $values.storage.mountPath }}}
        - {name: shm, mountPath: /dev/shm}
        {{- if eq $values.mode "job" }}
        - {name: job, mountPath: /etc/groupwise, readOnly: true}
        {{- end }}
        {{- range $values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: shared
      persistentVolumeClaim: {claimName: {{ include "groupwise.claimName" $root | quote }}}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ int $group.shmGiB }}Gi}
    {{- if eq $values.mode "job" }}
    - name: job
      configMap: {name: {{ include "groupwise.jobName" $root }}}
    {{- end }}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end -}}
