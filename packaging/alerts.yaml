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
      - alert: K3sNodeNotBackInService
        expr: k3s_shutdownd_return_pending == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is up but not back in service. Run k3s-shutdownd status."
