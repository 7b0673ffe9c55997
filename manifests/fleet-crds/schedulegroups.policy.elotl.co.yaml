apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: schedulegroups.policy.elotl.co
spec:
  group: policy.elotl.co
  names:
    kind: ScheduleGroup
    plural: schedulegroups
    singular: schedulegroup
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .policy.name
      name: Policy
      type: string
    - jsonPath: .scheduled
      name: Scheduled
      type: boolean
    - jsonPath: .placement.targets[0].cluster
      name: Cluster
      type: string
    - jsonPath: .conditions[0].reason
      name: State
      type: string
    - jsonPath: .conditions[1].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Objects that are scheduled as a unit. berth stores it before it writes to a
          member.
        properties:
          conditions:
            default: []
            description: "`Scheduled`, `Ready`, and `Warning` if there is any."
            items:
              description: >-
                Condition contains details for one aspect of the current state of this API
                Resource.
              properties:
                lastTransitionTime:
                  description: >-
                    lastTransitionTime is the last time the condition transitioned from one status
                    to another. This should be when the underlying condition changed.  If that is not
                    known, then using the time when the API field changed is acceptable.
                  format: date-time
                  type: string
                message:
                  description: >-
                    message is a human readable message indicating details about the transition.
                    This may be an empty string.
                  type: string
                observedGeneration:
                  description: >-
                    observedGeneration represents the .metadata.generation that the condition was
                    set based upon. For instance, if .metadata.generation is currently 12, but the
                    .status.conditions[x].observedGeneration is 9, the condition is out of date with
                    respect to the current state of the instance.
                  format: int64
                  type: integer
                reason:
                  description: >-
                    reason contains a programmatic identifier indicating the reason for the
                    condition's last transition. Producers of specific condition types may define expected
                    values and meanings for this field, and whether the values are considered a
                    guaranteed API. The value should be a CamelCase string. This field may not be empty.
                  type: string
                status:
                  description: status of the condition, one of True, False, Unknown.
                  type: string
                type:
                  description: type of condition in CamelCase or in foo.example.com/CamelCase.
                  type: string
              required:
              - lastTransitionTime
              - message
              - reason
              - status
              - type
              type: object
            type: array
          id:
            default: ""
            description: "The group's unique identifier: its policy and label, or its only object. The name has only a hash of it."
            type: string
          lastStatusUpdate:
            description: >-
              Time is a wrapper around time.Time which supports correct marshaling to YAML
              and JSON.  Wrappers are provided for many of the factory methods that the time
              package offers.
            format: date-time
            nullable: true
            type: string
          leaving:
            description: Previous clusters that still have copies of the group's objects.
            items:
              type: string
            type: array
          objectRefs:
            default: []
            items:
              properties:
                group:
                  type: string
                kind:
                  type: string
                name:
                  type: string
                namespace:
                  type: string
                version:
                  type: string
              required:
              - group
              - kind
              - name
              - namespace
              - version
              type: object
            type: array
          placement:
            default:
              divided: false
              targets: []
            properties:
              divided:
                default: false
                description: >-
                  Whether the replicas are divided between the targets, rather than duplicated on
                  each.
                type: boolean
              reservedUntil:
                description: >-
                  Capacity is reserved for unbound pods until all of them are bound, or until
                  this time.
                format: date-time
                nullable: true
                type: string
              targets:
                default: []
                items:
                  properties:
                    cluster:
                      type: string
                    domain:
                      description: The value of a spread's topology key.
                      nullable: true
                      type: string
                    undelivered:
                      description: >-
                        Whether the cluster is not known to have received the group, which therefore
                        does not wait for it in an outage.
                      type: boolean
                    workloads:
                      additionalProperties:
                        description: The replicas of one workload on one cluster.
                        properties:
                          fitted:
                            description: The number of replicas for which capacity was found.
                            format: int64
                            minimum: 0.0
                            type: integer
                          replicas:
                            format: int64
                            minimum: 0.0
                            type: integer
                          shape:
                            description: A hash of the scheduling-relevant fields of those replicas' pod template.
                            type: string
                        required:
                        - fitted
                        - replicas
                        - shape
                        type: object
                      default: {}
                      description: >-
                        By `Kind/namespace/name`, followed by `/` and the name of the pod set if it has
                        one.
                      type: object
                  required:
                  - cluster
                  type: object
                type: array
            type: object
          policy:
            default:
              name: ""
              namespace: ""
            description: The name is empty for an object that is placed by annotation.
            properties:
              name:
                default: ""
                type: string
              namespace:
                default: ""
                type: string
            type: object
          scheduled:
            default: false
            type: boolean
        type: object
    served: true
    storage: true
