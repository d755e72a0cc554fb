image:
  # Required: where you have pushed the image of deploy/Dockerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Keys of Secrets that exist. The chart makes none.
secrets:
  databaseUrl: { name: tideload, key: database-url }
  amqpUrl: { name: tideload, key: amqp-url }
  adminToken: { name: tideload, key: admin-token }
  # From `tideload tokens create NAME --role worker`. Workers start once it exists.
  workerToken: { name: tideload-worker, key: token }

tls:
  # false sends tokens unencrypted, for a network that encrypts by itself.
  enabled: true
  # Has tls.crt and tls.key, for the name SERVICE.NAMESPACE.svc.
  secretName: tideload-tls
  # The key in it of the authority's certificate. Empty: the system's authorities.
  caKey: ca.crt

logFormat: json
# An OpenTelemetry collector, for traces and metrics.
otlpEndpoint: ""

service:
  type: ClusterIP
  port: 7433
  annotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: { type: RuntimeDefault }

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

scheduler:
  replicas: 2
  # Of the PodDisruptionBudget. 0 makes none.
  maxUnavailable: 1
  resources:
    requests: { cpu: 100m, memory: 128Mi }
  # The volume at /tmp.
  scratch: { emptyDir: {} }
  serviceAccountName: ""
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# What every pool has, unless it says otherwise.
worker:
  replicas: 2
  slots: 8
  # How long tasks may go on in a pod that is stopping. Its grace period is 20 seconds longer.
  drainSeconds: 120
  maxUnavailable: 1
  resources:
    requests: { cpu: 500m, memory: 1Gi }
  # The volume at /tmp, for downloads and spills.
  scratch: { emptyDir: {} }
  # For a cloud's workload identity.
  serviceAccountName: ""
  # The jobs' secrets: variables for ${NAME}, and volumes for ${file:PATH}.
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # With KEDA, in place of `replicas`.
  autoscaling:
    enabled: false
    # The queue does not count tasks that are running, so at 0 the last worker is stopped even in a long one.
    minReplicas: 1
    maxReplicas: 10
    # Queued tasks for each worker. A step that waits for workers puts only 4 in the queue.
    queueLength: 2
    scaleDownSeconds: 600
    # {name, key} of one node's URL, with a host that resolves in KEDA's namespace. By default secrets.amqpUrl.
    amqpUrl: {}

# A Deployment for each. A pool takes any key of `worker`; `default: null` removes that one.
pools:
  default: {}

# A ServiceMonitor and a PodMonitor, for the Prometheus operator.
monitoring:
  enabled: false
  # From `tideload tokens create NAME --role viewer`.
  viewerToken: { name: tideload-viewer, key: token }
  interval: 30s
  labels: {}
