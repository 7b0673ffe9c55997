apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workloadrules.berth.dev
spec:
  group: berth.dev
  names:
    kind: WorkloadRule
    plural: workloadrules
    singular: workloadrule
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.group
      name: Group
      type: string
    - jsonPath: .status.conditions[0].status
      name: Valid
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Describes the pods and the readiness of custom kinds. It replaces any built-in
          rule for them.
        properties:
          spec:
            properties:
              base:
                description: The path that `base` names in other expressions; `spec` by default.
                nullable: true
                type: string
              failed:
                description: An expression that is true if the object has failed.
                nullable: true
                type: string
              group:
                description: The API group of the kinds.
                type: string
              kinds:
                description: "`*` stands for every kind of the group that no other rule names."
                items:
                  type: string
                type: array
              lifecycle:
                description: "`Service` by default."
                enum:
                - Service
                - Batch
                - Periodic
                - null
                nullable: true
                type: string
              podSets:
                default: []
                description: Empty for a kind that runs no pods.
                items:
                  description: Equivalent pods. Every string but a label's key is an expression.
                  properties:
                    autoscaled:
                      default: []
                      description: >-
                        Paths in the object that an autoscaler on a member changes, and that the hub
                        therefore does not restore.
                      items:
                        type: string
                      type: array
                    count:
                      description: The number of pods; 1 by default.
                      nullable: true
                      type: string
                    forEach:
                      description: The path of a list or a map. Each of its values is the `item` of one pod set.
                      nullable: true
                      type: string
                    labels:
                      description: The path of the labels that the pods get; those of the template by default.
                      nullable: true
                      type: string
                    name:
                      description: Unique within the object. By default the key or index of `item`.
                      nullable: true
                      type: string
                    selector:
                      additionalProperties:
                        type: string
                      default: {}
                      description: >-
                        The labels that identify these pods in their namespace; those of the template
                        by default.
                      type: object
                    set:
                      default: []
                      description: Fields that the operator sets in the template. A null value sets nothing.
                      items:
                        properties:
                          path:
                            description: A path in the pod template.
                            type: string
                          value:
                            type: string
                        required:
                        - path
                        - value
                        type: object
                      type: array
                    template:
                      description: The path of the pod template.
                      nullable: true
                      type: string
                    when:
                      description: If it is false, there is no pod set.
                      nullable: true
                      type: string
                    with:
                      description: The path of the only `item`. If the object lacks it, there is no pod set.
                      nullable: true
                      type: string
                  type: object
                type: array
              ready:
                description: >-
                  An expression that is true while the object is ready. By default, its `Ready`
                  or `Available` condition.
                nullable: true
                type: string
              scalable:
                description: >-
                  Whether `spec.replicas` multiplies the count of each pod set, and may be
                  divided between clusters.
                nullable: true
                type: boolean
              succeeded:
                description: An expression that is true once the object has succeeded.
                nullable: true
                type: string
              suspended:
                description: An expression that is true while the object is meant to have no pods.
                nullable: true
                type: string
            required:
            - group
            - kinds
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                description: "`Valid`, whose message names the invalid field."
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
            type: object
        required:
        - spec
        title: WorkloadRule
        type: object
    served: true
    storage: true
    subresources:
      status: {}
