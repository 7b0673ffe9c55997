# docs/fleet.md explains these.
image:
  repository: berth
  tag: ""
  pullSecrets: []

scheduler:
  replicas: 2
  capacityReservationTTL: 90s
  skipCapacityRelocate: false
  multiClusterCapacity: false
  lunaManagementEnabled: true
  groupSettleTime: 500ms
  resources:
    requests: {cpu: 100m, memory: 256Mi}

hub:
  registry: registry.k8s.io
  # No newer than the oldest member's, or the hub may fill in fields that the member refuses.
  kubernetesVersion: v1.34.3
  etcdVersion: 3.6.5-0
  # More DNS names under which people reach the hub.
  hosts: []
  service:
    type: ClusterIP
    annotations: {}
  storage:
    size: 10Gi
    className: ""
  etcdResources:
    requests: {cpu: 100m, memory: 256Mi}
  apiServerResources:
    requests: {cpu: 250m, memory: 768Mi}
  controllerResources:
    requests: {cpu: 50m, memory: 128Mi}
