{{- if .Values.service.enabled }}
{{- $service := .Values.service }}
{{- $name := include "groupwise.name" . }}
{{- $secret := include "groupwise.secretName" . | quote }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-api
  labels:
    {{- include "groupwise.labels" . | nindent 4 }}
spec:
  replicas: {{ int $service.replicas }}
  selector:
    matchLabels:
      {{- include "groupwise.serviceSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "groupwise.serviceSelector" . | nindent 8 }}
    spec:
      {{- include "groupwise.podBasics" (list . $service) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: service
          {{- include "groupwise.containerBasics" . | nindent 10 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          command: [groupwise, serve, --host, {{ $service.host | quote }}, --port, {{ int $service.port | quote }}]
          env:
            - {name: GROUPWISE_RUNS_DIR, value: {{ .Values.storage.mountPath }}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - name: GROUPWISE_API_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ $secret }}, key: api_token}
            {{- if eq .Values.mode "cluster" }}
            - {name: RAY_API_SERVER_ADDRESS, value: "http://{{ $name }}-head-svc:8265"}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ $secret }}, key: auth_token}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ int $service.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $service.resources }}
          volumeMounts:
            - {name: shared, mountPath: {{ .Values.storage.mountPath }}}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: {{ include "groupwise.claimName" . | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-api
  labels:
    {{- include "groupwise.serviceSelector" . | nindent 4 }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "groupwise.serviceSelector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int $service.port }}, targetPort: http}
{{- if $service.ingress.enabled }}
{{- $host := required "service.ingress.host is required" $service.ingress.host | quote }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}-api
  labels:
    {{- include "groupwise.labels" . | nindent 4 }}
  annotations: {{ toJson $service.ingress.annotations }}
spec:
  {{- with $service.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with $service.ingress.tlsSecret }}
  tls:
    - {hosts: [{{ $host }}], secretName: {{ . | quote }}}
  {{- end }}
  rules:
    - host: {{ $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}-api, port: {name: http}}
{{- end }}
{{- end }}
