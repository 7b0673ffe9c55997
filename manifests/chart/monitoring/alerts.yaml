groups:
  - name: berth
    rules:
      - alert: BerthPodsUnplaced
        expr: max by (reason) (berth_unplaced_pods) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "berth launches nothing for {{ $value }} pods ({{ $labels.reason }}). Their Events say why."
      - alert: BerthPodsWaiting
        # In a busy cluster some pod is always pending, so this also asks that none has started.
        expr: |
          max(berth_pending_pods) - (sum(berth_unplaced_pods) or vector(0)) > 0
            unless sum(increase(berth_pod_running_seconds_count[15m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} pods wait for a node, and none has started for 15 minutes."
      - alert: BerthLaunchesFailing
        expr: |
          sum(increase(berth_launches_total{outcome="failed"}[15m])) > 0
            unless sum(increase(berth_launches_total{outcome!="failed"}[15m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: EC2 refuses every launch. kubectl get launches shows why.
      - alert: BerthLimitReached
        expr: max by (limit) (berth_limited_pods) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods get no node because of the limit {{ $labels.limit }}."
      - alert: BerthCertificateExpiring
        # Renewal is due 30 days ahead.
        expr: min(berth_certificate_expiry_timestamp_seconds) - time() < 14 * 24 * 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The webhook's certificate expires within 14 days. The webhook's log says why it was not renewed.
      - alert: BerthWebhookBypassed
        # The first half needs the API server's metrics. Shadow mode has no webhook.
        expr: |
          sum(increase(apiserver_admission_webhook_fail_open_count{name=~".+[.]berth[.]dev"}[5m])) > 0
            or (absent(berth_admissions_total) unless on () berth_shadow_hourly_cost_dollars)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods are admitted without berth's webhook, so they get no hints and no checks.
      - alert: BerthHasNoLeader
        expr: absent(berth_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No scaler leads, so no node is launched or removed.
