{{- $hub := .Values.hub -}}
{{- $name := printf "%s-hub" .Release.Name -}}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace -}}
{{- /* An upgrade keeps the CA and the signing key, and issues the other certificates anew. */ -}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict -}}
{{- $ca := dict -}}
{{- if $kept -}}
  {{- $ca = buildCustomCert (get $kept "ca.crt") (get $kept "ca.key") -}}
{{- else -}}
  {{- $ca = genCA "berth hub" 3650 -}}
{{- end -}}
{{- $signingKey := get $kept "accounts.key" | default (genPrivateKey "ecdsa" | b64enc) -}}
{{- $serving := genSignedCert $name (list "127.0.0.1") (concat (list $host "localhost") $hub.hosts) 1095 $ca -}}
{{- $admin := genSignedCert "hub-admin" nil nil 1095 $ca -}}
{{- $kubeconfig := dict "ca" $ca "user" $admin -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "fleet.metadata" (list . "hub") | nindent 2 }}
  annotations:
    # It belongs with the volume, which outlasts the release too.
    helm.sh/resource-policy: keep
data:
  ca.crt: {{ $ca.Cert | b64enc }}
  ca.key: {{ $ca.Key | b64enc }}
  tls.crt: {{ $serving.Cert | b64enc }}
  tls.key: {{ $serving.Key | b64enc }}
  accounts.key: {{ $signingKey }}
  # Helm's certificates can name no group, so the administrator is allowed by name, and all others by RBAC.
  admin.jsonl: {{ dict "apiVersion" "abac.authorization.kubernetes.io/v1beta1" "kind" "Policy" "spec" (dict "user" "hub-admin" "namespace" "*" "resource" "*" "apiGroup" "*" "nonResourcePath" "*") | toJson | b64enc }}
  kubeconfig: {{ include "fleet.kubeconfig" (set $kubeconfig "server" (printf "https://%s:6443" $host)) | b64enc }}
  local.kubeconfig: {{ include "fleet.kubeconfig" (set $kubeconfig "server" "https://127.0.0.1:6443") | b64enc }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "fleet.metadata" (list . "hub") | nindent 2 }}
  annotations: {{ toJson $hub.service.annotations }}
spec:
  type: {{ $hub.service.type | quote }}
  selector:
    {{- include "fleet.labels" (list . "hub") | nindent 4 }}
  ports:
    - {name: https, port: 6443}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "fleet.metadata" (list . "hub") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name | quote }}
  selector:
    matchLabels:
      {{- include "fleet.labels" (list . "hub") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fleet.labels" (list . "hub") | nindent 8 }}
    spec:
      {{- include "fleet.pod" . | nindent 6 }}
      containers:
        # Only the pod's own containers can reach it.
        - name: etcd
          image: {{ printf "%s/etcd:%s" $hub.registry $hub.etcdVersion | quote }}
          command:
            - etcd
            - --data-dir=/var/lib/hub/etcd
            - --listen-client-urls=http://127.0.0.1:2379
            - --advertise-client-urls=http://127.0.0.1:2379
            - --listen-peer-urls=http://127.0.0.1:2380
            - --initial-advertise-peer-urls=http://127.0.0.1:2380
            - --initial-cluster=default=http://127.0.0.1:2380
          volumeMounts:
            - {name: data, mountPath: /var/lib/hub}
          {{- include "fleet.container" $hub.etcdResources | nindent 10 }}
        - name: kube-apiserver
          image: {{ printf "%s/kube-apiserver:%s" $hub.registry $hub.kubernetesVersion | quote }}
          command:
            - kube-apiserver
            - --etcd-servers=http://127.0.0.1:2379
            - --secure-port=6443
            - --endpoint-reconciler-type=none
            - --service-cluster-ip-range=10.96.0.0/16
            - --tls-cert-file=/etc/hub/tls.crt
            - --tls-private-key-file=/etc/hub/tls.key
            - --client-ca-file=/etc/hub/ca.crt
            - --authorization-mode=ABAC,RBAC
            - --authorization-policy-file=/etc/hub/admin.jsonl
            - --allow-privileged
            - --service-account-issuer=https://{{ $host }}
            - --service-account-key-file=/etc/hub/accounts.key
            - --service-account-signing-key-file=/etc/hub/accounts.key
            - --disable-admission-plugins=ServiceAccount,LimitRanger,ResourceQuota,Priority,RuntimeClass,DefaultTolerationSeconds,DefaultStorageClass,DefaultIngressClass,StorageObjectInUseProtection,PersistentVolumeClaimResize,MutatingAdmissionWebhook,ValidatingAdmissionWebhook
          ports:
            - {name: https, containerPort: 6443}
          startupProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 8
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
          volumeMounts:
            - {name: keys, mountPath: /etc/hub, readOnly: true}
          {{- include "fleet.container" $hub.apiServerResources | nindent 10 }}
              # The image's binary is marked with it, and so cannot start without it.
              add: [NET_BIND_SERVICE]
        - name: kube-controller-manager
          image: {{ printf "%s/kube-controller-manager:%s" $hub.registry $hub.kubernetesVersion | quote }}
          command:
            - kube-controller-manager
            - --kubeconfig=/etc/hub/local.kubeconfig
            - --leader-elect=false
            - --secure-port=0
            - --controllers=namespace-controller,garbage-collector-controller,ttl-after-finished-controller
          volumeMounts:
            - {name: keys, mountPath: /etc/hub, readOnly: true}
          {{- include "fleet.container" $hub.controllerResources | nindent 10 }}
      volumes:
        - name: keys
          secret:
            secretName: {{ $name | quote }}
            items:
              {{- range list "ca.crt" "tls.crt" "tls.key" "accounts.key" "admin.jsonl" "local.kubeconfig" }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $hub.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ $hub.storage.size | quote }}
