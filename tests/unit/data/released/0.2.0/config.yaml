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
handOverTimeout: 40s
jobCompletionTimeout: 2s
orderByConnections: false
stayCordoned: false
observeOnly: false
k3sUnit: k3s-agent
k3sDataDirectory: /var/lib/rancher/k3s
kubeletDirectory: /var/lib/kubelet
