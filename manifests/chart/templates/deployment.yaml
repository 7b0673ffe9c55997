apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "berth.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.deployment.replicas }}
  strategy:
    {{- if .Values.deployment.hostNetwork }}
    # A further pod would need a node whose ports are free.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "berth.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "berth.labels" . | nindent 8 }}
      annotations:
        # Settings are read at start, so a change rolls the pods.
        berth.dev/settings-checksum: {{ omit .Values "deployment" | toYaml | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: scaler
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      {{- if .Values.deployment.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- include "berth.pod" . | nindent 6 }}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "berth.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        {{- if not .Values.shadow.enabled }}
        - {{ include "berth.container" (dict "root" . "command" "webhook" "port" 8080) | indent 10 | trim }}
            - --listen=[::]:8443
          ports:
            - {name: admission, containerPort: 8443}
            - {name: webhook-metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: 8080}
            periodSeconds: 2
        {{- end }}
        - {{ include "berth.container" (dict "root" . "command" "scaler" "port" 8081) | indent 10 | trim }}
          ports:
            - {name: scaler-metrics, containerPort: 8081}
          readinessProbe:
            httpGet: {path: /readyz, port: 8081}
            periodSeconds: 2
            # By the second success the webhook has heard from the scaler.
            successThreshold: 2
            # A scaler that lists a large cluster again must not take its webhook out of the Service.
            failureThreshold: 150
          lifecycle:
            # The webhook serves on for 5 s, and gives selectors and gates only while it hears from its scaler.
            preStop:
              sleep: {seconds: 6}
      volumes:
        - name: settings
          configMap:
            name: {{ .Release.Name | quote }}
        - name: socket
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "berth.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "berth.selector" . | nindent 6 }}
