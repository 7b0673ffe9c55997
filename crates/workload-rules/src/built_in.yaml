# The specs of the built-in WorkloadRules. docs/workload-rules.md describes the format.

# A RayCluster holds the state of its running jobs, so it is a Batch.
- group: ray.io
  kinds: [RayCluster]
  lifecycle: Batch
  suspended: spec.suspend
  ready: >-
    (condition('HeadPodReady') || status.state == 'ready')
    && status.readyWorkerReplicas >= status.desiredWorkerReplicas
  # Its state `failed` is not final.
  failed: "false"
  podSets:
    - &ray-head
      with: base.headGroupSpec
      name: "'head'"
      template: item.template
      selector:
        ray.io/cluster: &ray-cluster status.rayClusterName ?? status.activeServiceStatus.rayClusterName ?? metadata.name
        ray.io/node-type: "'head'"
      # The autoscaler's container.
      set:
        - path: spec.overhead.cpu
          value: "base.enableInTreeAutoscaling ? concat(base.autoscalerOptions.resources.requests.cpu ?? '500m') : null"
        - path: spec.overhead.memory
          value: >-
            base.enableInTreeAutoscaling ? concat(base.autoscalerOptions.resources.requests.memory ?? '512Mi') : null
    - &ray-workers
      forEach: base.workerGroupSpecs
      name: concat('worker-', item.groupName)
      template: item.template
      count: >-
        item.suspend ? 0 : min(max(item.replicas, item.minReplicas, 0), item.maxReplicas) * (item.numOfHosts ?? 1)
      selector:
        ray.io/cluster: *ray-cluster
        ray.io/group: item.groupName
      autoscaled:
        - "spec.enableInTreeAutoscaling ? item.replicas : null"
        - "spec.enableInTreeAutoscaling ? item.scaleStrategy : null"
- group: ray.io
  kinds: [RayJob]
  lifecycle: Batch
  base: spec.rayClusterSpec
  suspended: spec.suspend
  ready: status.jobDeploymentStatus == 'Running'
  succeeded: status.jobDeploymentStatus == 'Complete'
  failed: >-
    status.jobDeploymentStatus == 'Failed' || status.jobDeploymentStatus == 'ValidationFailed'
    || status.jobDeploymentStatus == 'Complete' && status.jobStatus == 'FAILED'
  podSets:
    - *ray-head
    - *ray-workers
    - when: spec.submissionMode ?? 'K8sJobMode' == 'K8sJobMode'
      name: "'submitter'"
      template: spec.submitterPodTemplate
      selector: {job-name: metadata.name}
      set:
        - path: spec.containers[0].resources.requests.cpu
          value: "spec.submitterPodTemplate ? null : '500m'"
        - path: spec.containers[0].resources.requests.memory
          value: "spec.submitterPodTemplate ? null : '200Mi'"
- group: ray.io
  kinds: [RayService]
  base: spec.rayClusterConfig
  suspended: spec.suspend
  ready: condition('Ready') || status.serviceStatus == 'Running'
  podSets: [*ray-head, *ray-workers]

- group: sparkoperator.k8s.io
  kinds: [SparkApplication]
  lifecycle: Batch
  suspended: spec.suspend
  ready: status.applicationState.state == 'RUNNING'
  succeeded: status.applicationState.state == 'COMPLETED'
  failed: status.applicationState.state == 'FAILED'
  podSets: &spark-pods
    - with: base.driver
      template: item.template
      labels: item.labels
      selector: &spark-selector
        sparkoperator.k8s.io/app-name: status.lastRunName ?? metadata.name
        spark-role: key
      set: &spark-fields
        - path: spec.containers[0].resources.requests.cpu
          value: >-
            item.coreRequest ?? base.sparkConf[concat('spark.kubernetes.', key, '.request.cores')]
            ?? item.cores ?? base.sparkConf[concat('spark.', key, '.cores')] ?? 1
        - path: spec.containers[0].resources.limits.cpu
          value: item.coreLimit
        # The heap, its overhead, and an executor's Python and off-heap memory. The request is the same.
        - path: spec.containers[0].resources.limits.memory
          value: >-
            concat(floor(
              jvmMebibytes(item.memory ?? base.sparkConf[concat('spark.', key, '.memory')] ?? '1g')
              + (jvmMebibytes(item.memoryOverhead ?? base.sparkConf[concat('spark.', key, '.memoryOverhead')])
                ?? max(384, jvmMebibytes(item.memory ?? base.sparkConf[concat('spark.', key, '.memory')] ?? '1g')
                  * (base.memoryOverheadFactor ?? (base.type == 'Python' || base.type == 'R' ? 0.4 : 0.1))))
              + (key == 'executor' && base.type == 'Python'
                ? jvmMebibytes(base.sparkConf['spark.executor.pyspark.memory'] ?? 0) : 0)
              + (key == 'executor' && base.sparkConf['spark.memory.offHeap.enabled']
                ? jvmMebibytes(base.sparkConf['spark.memory.offHeap.size'] ?? 0) : 0)
            ), 'Mi')
        - {path: "spec.containers[0].resources.limits[item.gpu.name]", value: item.gpu.quantity}
        - {path: "spec.containers[1]", value: "item.sidecars[0]"}
        - {path: "spec.containers[2]", value: "item.sidecars[1]"}
        - {path: "spec.containers[3]", value: "item.sidecars[2]"}
        - {path: spec.initContainers, value: item.initContainers}
        - {path: spec.nodeSelector, value: "item.nodeSelector ?? base.nodeSelector"}
        - {path: spec.affinity, value: item.affinity}
        - {path: spec.tolerations, value: item.tolerations}
        - {path: spec.priorityClassName, value: item.priorityClassName}
        - {path: metadata.annotations, value: item.annotations}
    - with: base.executor
      template: item.template
      labels: item.labels
      count: >-
        max(item.instances ?? base.sparkConf['spark.executor.instances'],
          base.dynamicAllocation.enabled
            ? max(base.dynamicAllocation.initialExecutors, base.dynamicAllocation.minExecutors, 0) : null)
      selector: *spark-selector
      set: *spark-fields
- group: sparkoperator.k8s.io
  kinds: [ScheduledSparkApplication]
  lifecycle: Periodic
  base: spec.template
  suspended: spec.suspend
  podSets: *spark-pods

- group: kubeflow.org
  kinds: [PyTorchJob, TFJob, XGBoostJob, PaddleJob, JAXJob]
  lifecycle: Batch
  suspended: spec.runPolicy.suspend
  ready: condition('Running')
  podSets:
    - forEach: >-
        spec.pytorchReplicaSpecs ?? spec.tfReplicaSpecs ?? spec.xgbReplicaSpecs ?? spec.paddleReplicaSpecs
        ?? spec.jaxReplicaSpecs
      name: lower(key)
      template: item.template
      count: item.replicas
      selector:
        training.kubeflow.org/job-name: metadata.name
        training.kubeflow.org/replica-type: lower(key)
- group: kubeflow.org
  kinds: [MPIJob]
  lifecycle: Batch
  suspended: spec.runPolicy.suspend
  ready: condition('Running')
  podSets:
    - forEach: spec.mpiReplicaSpecs
      name: lower(key)
      template: item.template
      count: "item.replicas ?? (key == 'Worker' ? 0 : 1)"
      selector:
        training.kubeflow.org/job-name: metadata.name
        training.kubeflow.org/job-role: lower(key)
# The pod template is in the job's runtime, so the pods are known only if the job states their number and resources.
- group: trainer.kubeflow.org
  kinds: [TrainJob]
  lifecycle: Batch
  suspended: spec.suspend
  ready: sum(status.jobsStatus, 'ready') > 0
  podSets:
    - when: spec.trainer.numNodes && spec.trainer.resourcesPerNode
      name: "'node'"
      count: spec.trainer.numNodes
      selector:
        jobset.sigs.k8s.io/jobset-name: metadata.name
        jobset.sigs.k8s.io/replicatedjob-name: "'node'"
      set:
        - {path: "spec.containers[0].resources", value: spec.trainer.resourcesPerNode}

- group: jobset.x-k8s.io
  kinds: [JobSet]
  lifecycle: Batch
  suspended: spec.suspend
  ready: sum(status.replicatedJobsStatus, 'ready') > 0
  podSets:
    - forEach: spec.replicatedJobs
      name: item.name
      template: item.template.spec.template
      count: (item.replicas ?? 1) * min(item.template.spec.parallelism ?? 1, item.template.spec.completions)
      selector:
        jobset.sigs.k8s.io/jobset-name: metadata.name
        jobset.sigs.k8s.io/replicatedjob-name: item.name

- group: leaderworkerset.x-k8s.io
  kinds: [LeaderWorkerSet]
  scalable: true
  base: spec.leaderWorkerTemplate
  ready: status.readyReplicas >= spec.replicas ?? 1 && status.updatedReplicas >= spec.replicas ?? 1
  podSets:
    - with: base.leaderTemplate
      name: "'leader'"
      template: item
      selector:
        leaderworkerset.sigs.k8s.io/name: metadata.name
        leaderworkerset.sigs.k8s.io/worker-index: "'0'"
    - name: "'worker'"
      template: base.workerTemplate
      count: "(base.size ?? 1) - (base.leaderTemplate ? 1 : 0)"
      selector:
        leaderworkerset.sigs.k8s.io/name: metadata.name

# With a `workloadRef`, the pod template is in another object.
- group: argoproj.io
  kinds: [Rollout]
  scalable: true
  ready: status.phase == 'Healthy'
  failed: status.phase == 'Degraded'
  # Its condition `Completed` describes one update.
  succeeded: "false"
  podSets:
    - when: "!spec.workloadRef"
      template: spec.template

# Kinds that run no pods of their own.
- {group: argoproj.io, kinds: [AnalysisTemplate, ClusterAnalysisTemplate]}
- {group: berth.dev, kinds: ["*"]}
- {group: cert-manager.io, kinds: ["*"]}
- {group: external-secrets.io, kinds: ["*"]}
- {group: monitoring.coreos.com, kinds: [PodMonitor, PrometheusRule, ServiceMonitor]}
- {group: networking.istio.io, kinds: ["*"]}
- {group: security.istio.io, kinds: ["*"]}
- {group: cilium.io, kinds: [CiliumNetworkPolicy, CiliumClusterwideNetworkPolicy]}
- {group: keda.sh, kinds: [TriggerAuthentication, ClusterTriggerAuthentication]}
- {group: trainer.kubeflow.org, kinds: [TrainingRuntime, ClusterTrainingRuntime]}
