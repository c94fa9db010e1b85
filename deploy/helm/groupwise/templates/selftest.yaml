{{- $name := include "groupwise.name" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-selftest
  labels:
    {{- include "groupwise.labels" . | nindent 4 }}
    app.kubernetes.io/component: selftest
  annotations:
    helm.sh/hook: test
    # Kept after it ends, or `helm test --logs` would have nothing to read.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "groupwise.podBasics" (list . .Values.head) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: selftest
      {{- include "groupwise.containerBasics" . | nindent 6 }}
      securityContext: {{ include "groupwise.unprivileged" . }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 1Gi}
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        {{- if eq .Values.mode "cluster" }}
        - {name: RAY_API_SERVER_ADDRESS, value: "http://{{ $name }}-head-svc:8265"}
        - {name: RAY_AUTH_MODE, value: token}
        - name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ include "groupwise.secretName" . | quote }}, key: auth_token}
        {{- /* Told what to expect, the job cannot take a cluster whose GPU pods are pending for one without GPUs. */}}
        - name: JOB_RUNTIME_ENV
          value: {{ dict "env_vars" (dict "GROUPWISE_MAX_NODES" (include "groupwise.maxNodes" .)) | toJson | quote }}
        {{- end }}
      command:
        - sh
        - -ec
        {{- if eq .Values.mode "cluster" }}
        {{- /* `ray job submit` also exits with 0 when the job is stopped or its log stream closes early. */}}
        - |
          id=selftest-$(date +%s%N)
          ray job submit --submission-id "$id" --runtime-env-json "$JOB_RUNTIME_ENV" -- groupwise selftest
          ray job status "$id" | grep "Job '$id' succeeded"
        {{- else }}
        {{- /* Helm reports success for a release that has no test. */}}
        - |
          echo "Nothing was tested: mode: job has no standing cluster."
          echo "Install the same values with --set mode=cluster and without job.config, and run helm test on that."
          exit 1
        {{- end }}
