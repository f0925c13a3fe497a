shutdownGracePeriod: 1m30s
shutdownGracePeriodCriticalPods: 10s
cleanupGracePeriod: 40
disruptionBudgetTimeout: 1s
stopInPlace: never
deferNotReady: false
infrastructure:
  - name: minio
    role: file-server
    labels:
      app: minio
    container: server
    namespace: storage
hooks:
  beforeDrain:
    - name: snapshot
      command: exit 0
      timeout: 20s
  afterDrain+:
    - command: [/usr/bin/true]
metricsDirectory: /run/k3s-shutdownd
