image: { repository: registry.example/tideload, tag: "1", pullSecrets: [{ name: registry }] }
otlpEndpoint: http://collector:4318
service: { port: 443, annotations: { team: data } }
monitoring: { enabled: true, labels: { release: prometheus } }
scheduler:
  env: [{ name: TIDELOAD_RETENTION, value: 90d }]
worker:
  autoscaling: { enabled: true }
  envFrom: [{ secretRef: { name: job-secrets } }]
pools:
  erp:
    slots: 2
    replicas: 1
    drainSeconds: 900
    autoscaling: { enabled: false }
    serviceAccountName: erp
    volumes: [{ name: erp, secret: { secretName: erp } }]
    volumeMounts: [{ name: erp, mountPath: /run/secrets/erp, readOnly: true }]
    podAnnotations: { team: data }
    podLabels: { network: erp }
    nodeSelector: { network: erp }
    tolerations: [{ key: erp, operator: Exists }]
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{ matchExpressions: [{ key: disk, operator: Exists }] }]
  Large_Files:
    autoscaling: { maxReplicas: 3, amqpUrl: { name: keda, key: url } }
    scratch:
      ephemeral:
        volumeClaimTemplate:
          spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 100Gi } } }
