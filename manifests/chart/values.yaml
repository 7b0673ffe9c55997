# Every setting of berth is a value of this chart; docs/settings.md lists them all.
# These are the ones that the templates read, with their defaults.

# Pods with any of these labels or annotations (key=value,key=value) are berth's to place.
labels: elotl-luna=true
podAnnotations: ""

# The only namespaces that berth serves (empty means all), and those that it leaves alone.
namespaces: []
namespacesExclude: []

aws:
  # The name of the EKS cluster. Required.
  clusterName: ""

limits:
  # Dollars an hour, for all of berth's nodes together.
  hourlyCost: 100

shadow:
  # Only report what berth would run and save, beside the present autoscaler.
  enabled: false

image:
  repository: berth
  pullSecrets: []

deployment:
  replicas: 2
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations:
    - key: CriticalAddonsOnly
      operator: Exists
  hostNetwork: false
  env: {}
  webhookResources:
    requests:
      cpu: 100m
      memory: 64Mi
  scalerResources:
    requests:
      cpu: 250m
      memory: 256Mi

serviceAccount:
  annotations: {}

service:
  port: 443

monitoring:
  serviceMonitor: false
  alerts: false
  dashboard: false
  labels: {}

cutover:
  check: true

certManager:
  enabled: false
  issuerRef: {}
