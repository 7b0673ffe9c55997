apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeoverlays.berth.dev
spec:
  group: berth.dev
  names:
    kind: NodeOverlay
    plural: nodeoverlays
    shortNames:
    - bno
    singular: nodeoverlay
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .spec.weight
      name: Weight
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Changes the price or the extended resources that berth assumes for instance
          types.
        properties:
          spec:
            description: >-
              Changes the price or the extended resources that berth assumes for instance
              types, in pools with an EC2NodeClass.
            properties:
              capacity:
                additionalProperties:
                  x-kubernetes-int-or-string: true
                description: Extended resources and huge pages that the nodes will advertise.
                type: object
              price:
                description: The price in USD per hour, such as `"1.25"`. Excludes `priceAdjustment`.
                nullable: true
                type: string
              priceAdjustment:
                description: A signed amount or percentage, such as `"+0.50"` or `"-10%"`. Excludes `price`.
                nullable: true
                type: string
              requirements:
                default: []
                description: >-
                  Selects offerings by the labels that their nodes would have, including those of
                  the pool. Empty selects all.
                items:
                  properties:
                    key:
                      maxLength: 316
                      minLength: 1
                      type: string
                    minValues:
                      description: >-
                        The fewest distinct values of `key` among the instance types that fit a node's
                        pods.
                      format: int32
                      maximum: 50.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                    operator:
                      enum:
                      - In
                      - NotIn
                      - Exists
                      - DoesNotExist
                      - Gt
                      - Lt
                      - Gte
                      - Lte
                      type: string
                    values:
                      items:
                        type: string
                      type: array
                  required:
                  - key
                  - operator
                  type: object
                  x-kubernetes-validations:
                  - message: the operator In needs a value, and at least minValues of them
                    rule: "self.operator != 'In' || has(self.values) && size(self.values) >= (has(self.minValues) ? self.minValues : 1)"
                  - message: the operators Gt, Lt, Gte and Lte need exactly one value
                    rule: "!(self.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(self.values) && size(self.values) == 1"
                maxItems: 100
                type: array
              weight:
                description: >-
                  For the price and for each resource, the matching overlay of the highest weight
                  applies. Ties go by name.
                format: int32
                maximum: 10000.0
                minimum: 1.0
                nullable: true
                type: integer
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                description: "`Ready` is false if the overlay is invalid, and so has no effect."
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
        title: NodeOverlay
        type: object
    served: true
    storage: true
    subresources:
      status: {}
