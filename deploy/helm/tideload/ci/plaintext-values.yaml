image: { repository: registry.example/tideload }
tls: { enabled: false }
monitoring: { enabled: true }
scheduler: { replicas: 1, maxUnavailable: 0 }
pools: { default: null, erp: {} }
