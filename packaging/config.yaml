# Configuration of k3s-shutdownd. Every key is optional; single values are shown with their defaults.
# Files in config.yaml.d/ apply after this one, in name order.
#
#   k3s-shutdownd config validate         checks them all
#   systemctl reload k3s-shutdownd        applies it
#   k3s-shutdownd config                  shows the values in force

# The time for all pods to stop, and the part of it that is kept for critical pods. As in kubelet.
#shutdownGracePeriod: 2m
#shutdownGracePeriodCriticalPods: 0s

# Instead of those two, a time for each range of priorities. As in kubelet.
#shutdownGracePeriodByPodPriority:
#  - priority: 0
#    shutdownGracePeriodSeconds: 60
#  - priority: 2000000000
#    shutdownGracePeriodSeconds: 20

# Added to the pods' time, to stop k3s, unmount volumes and clean up. At least 5s.
#cleanupGracePeriod: 30s

# The longest wait for a PodDisruptionBudget. After it, the pod is stopped anyway and the report says so.
#disruptionBudgetTimeout: 20s

# The longest wait for a pod's replacement, also under `reboot`. After it, the pod stops in place.
# 0s turns hand-overs and all waiting for traffic off.
#handOverTimeout: 45s

# How long Jobs may go on running before any pod is stopped. One that is interrupted runs again.
#jobCompletionTimeout: 0s

# Stop pods where they are instead of evicting them: auto (unless moving is known to be safe), always, or never
# (which only takes for granted that another node fits).
#stopInPlace: auto

# Hold back Ready=False until volumes are unmounted: auto (if a pod would suffer from it), always or never.
#deferNotReady: auto

# Within a priority, stop a pod after those that have a TCP connection open to it.
#orderByConnections: true

# More pods that others need in order to stop. The role is storage, file-server, driver, dns or network.
#infrastructure:
#  - name: minio
#    role: storage
#    namespace: storage
#    labels:
#      app: minio

# Commands to run as root: before any pod is touched, and after everything has stopped.
# Their time comes out of the deadline.
#hooks:
#  beforeDrain:
#    - name: etcd-snapshot
#      command: k3s etcd-snapshot save
#      timeout: 30s
#  afterDrain:
#    - command: [/usr/bin/sync]
#  # `k3s-shutdownd reboot` waits until each of these exits with 0.
#  beforeReboot:
#    - command: "! systemctl is-active backup.service"
#  # When the pods are ready again after a shutdown, and when `k3s-shutdownd reboot` gives up.
#  afterReturn:
#    - command: logger "$NODE_NAME is back, $SHUTDOWN_RESULT"
#  rebootFailed:
#    - command: logger "$NODE_NAME was not rebooted, $SHUTDOWN_CAUSE"

# After boot, keep the node cordoned until `k3s-shutdownd resume` or `kubectl uncordon`.
#stayCordoned: false

# At a shutdown, only log the plan.
#observeOnly: false

# Where to write metrics for node-exporter's textfile collector. The default is the first that exists of
# /var/lib/prometheus/node-exporter and /var/lib/node_exporter/textfile_collector, else /run/k3s-shutdownd.
#metricsDirectory: /var/lib/prometheus/node-exporter

# k3s is found by what runs. These are for a script that hides its flags, where that isn't enough.
#k3sUnit: k3s.service
#k3sDataDirectory: /var/lib/rancher/k3s
#kubeletDirectory: /var/lib/kubelet
