{{- $scheduler := .Values.scheduler -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "fleet.metadata" (list . "scheduler") | nindent 2 }}
spec:
  replicas: {{ $scheduler.replicas }}
  selector:
    matchLabels:
      {{- include "fleet.labels" (list . "scheduler") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fleet.labels" (list . "scheduler") | nindent 8 }}
      annotations:
        # Each upgrade issues a certificate, which is read at start.
        berth.dev/release-revision: {{ .Release.Revision | quote }}
    spec:
      {{- include "fleet.pod" . | nindent 6 }}
      containers:
        - name: fleet
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          args:
            - fleet
            - --kubeconfig=/etc/hub/kubeconfig
            - --metrics-listen=[::]:8081
            - {{ printf "--capacity-reservation-ttl=%v" $scheduler.capacityReservationTTL | quote }}
            - {{ printf "--skip-capacity-relocate=%v" $scheduler.skipCapacityRelocate | quote }}
            - {{ printf "--multi-cluster-capacity=%v" $scheduler.multiClusterCapacity | quote }}
            - {{ printf "--luna-management-enabled=%v" $scheduler.lunaManagementEnabled | quote }}
            - {{ printf "--group-settle-time=%v" $scheduler.groupSettleTime | quote }}
          ports:
            - {name: metrics, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          volumeMounts:
            - {name: kubeconfig, mountPath: /etc/hub, readOnly: true}
          {{- include "fleet.container" $scheduler.resources | nindent 10 }}
      volumes:
        - name: kubeconfig
          secret:
            secretName: {{ printf "%s-hub" .Release.Name | quote }}
            items:
              - {key: kubeconfig, path: kubeconfig}
