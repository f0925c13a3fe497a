# Example Prometheus rules for the metrics that k3s-shutdownd writes for node-exporter's textfile collector.
groups:
  - name: k3s-shutdownd
    rules:
      - alert: K3sShutdownUnprotected
        expr: k3s_shutdownd_lock_held == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds no delay lock. Run k3s-shutdownd check."
      - alert: K3sShutdownWithoutK3s
        expr: k3s_shutdownd_k3s_found == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "k3s isn't found on {{ $labels.instance }}. Run k3s-shutdownd check."
      - alert: K3sShutdownOnlyObserves
        expr: k3s_shutdownd_observe_only == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} still has observeOnly set, so a shutdown drains nothing."
      - alert: K3sShutdownMetricsStale
        expr: abs(node_boot_time_seconds - on (instance) k3s_shutdownd_boot_time_seconds) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} hasn't run since its boot."
      - alert: K3sShutdownMetricsGone
        expr: >-
          (max_over_time(k3s_shutdownd_lock_held[7d]) unless on (instance) k3s_shutdownd_lock_held)
          and on (instance) node_boot_time_seconds
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is up, and no longer has the metrics of k3s-shutdownd."
      - alert: K3sShutdownMetricsAbsent
        expr: absent(k3s_shutdownd_lock_held)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "No node has the metrics of k3s-shutdownd. See metricsDirectory."
      - alert: K3sShutdownTimeCapped
        expr: k3s_shutdownd_logind_limit_seconds < k3s_shutdownd_deadline_seconds
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "logind on {{ $labels.instance }} allows less time than is configured."
      - alert: K3sShutdownConfigBroken
        expr: k3s_shutdownd_config_valid == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on its last good configuration. Run k3s-shutdownd config."
      - alert: K3sShutdownUnclean
        expr: >-
          k3s_shutdownd_last_shutdown_result{result=~"unclean|unfinished"} == 1
          and on (instance) time() - k3s_shutdownd_last_shutdown_timestamp_seconds < 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last shutdown of {{ $labels.instance }} was {{ $labels.result }}. Run k3s-shutdownd report."
      - alert: K3sBootEndedWithoutDrain
        expr: >-
          k3s_shutdownd_last_shutdown_result{result="undrained"} == 1
          and on (instance) time() - k3s_shutdownd_last_shutdown_timestamp_seconds < 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost power, crashed or was reset. Its pods were not stopped."
      - alert: K3sNodeNotBackInService
        expr: k3s_shutdownd_return_pending == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is up but not back in service. Run k3s-shutdownd status."
      - alert: K3sPodsNotRecovered
        expr: k3s_shutdownd_pods_not_recovered == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workload }} hasn't recovered from the last shutdown of {{ $labels.instance }}."
      - alert: K3sRebootOverdue
        # This suits the nightly timer. Raise it if yours runs less often.
        expr: k3s_shutdownd_reboot_required == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has needed a reboot for a day. Run k3s-shutdownd status."
      - alert: K3sRebootFailed
        expr: >-
          k3s_shutdownd_reboot_failed == 1
          and on (instance) time() - k3s_shutdownd_last_shutdown_timestamp_seconds < 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last reboot of {{ $labels.instance }} gave up. Run k3s-shutdownd report."
