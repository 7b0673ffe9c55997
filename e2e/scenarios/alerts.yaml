# For `promtool test rules`. Each alert fires for its fault, and stays silent for the healthy case that is most like it.
rule_files: [../../manifests/chart/monitoring/alerts.yaml]
tests:
  - name: a busy, healthy cluster
    interval: 1m
    input_series:
      - {series: berth_pending_pods, values: 5x40}
      - {series: berth_pod_running_seconds_count, values: 0+3x40}
      - {series: 'berth_unplaced_pods{reason="size"}', values: 1x10 stale}
      - {series: 'berth_limited_pods{limit="nodes"}', values: 1x3 stale}
      - {series: 'berth_launches_total{outcome="failed"}', values: 0+1x40}
      - {series: 'berth_launches_total{outcome="filled"}', values: 0+1x40}
      - {series: berth_certificate_expiry_timestamp_seconds, values: 2592000x40}
      - {series: berth_admissions_total, values: 0+9x40}
      - {series: 'apiserver_admission_webhook_fail_open_count{name="hints.berth.dev"}', values: 0x10 1x30}
      - {series: 'apiserver_admission_webhook_fail_open_count{name="other.example.com"}', values: 0+1x40}
      - {series: 'berth_leader{pod="a"}', values: 1x10 0x30}
      - {series: 'berth_leader{pod="b"}', values: 0x11 1x30}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: pods that cannot be placed
    interval: 1m
    input_series:
      - {series: berth_pending_pods, values: 2x20}
      - {series: 'berth_unplaced_pods{reason="limit"}', values: 2x20}
      - {series: 'berth_limited_pods{limit="nodes"}', values: 2x20}
    alert_rule_test:
      - {alertname: BerthPodsWaiting, eval_time: 20m, exp_alerts: []}
      - alertname: BerthPodsUnplaced
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, reason: limit}
            exp_annotations: {summary: berth launches nothing for 2 pods (limit). Their Events say why.}
      - alertname: BerthLimitReached
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, limit: nodes}
            exp_annotations: {summary: 2 pods get no node because of the limit nodes.}

  - name: everything fails
    interval: 1m
    input_series:
      - {series: berth_pending_pods, values: 5x20}
      - {series: berth_pod_running_seconds_count, values: 7x20}
      - {series: 'berth_launches_total{outcome="failed"}', values: 0+1x20}
      - {series: 'berth_launches_total{outcome="filled"}', values: 4x20}
      - {series: berth_certificate_expiry_timestamp_seconds, values: 86400x20}
      - {series: berth_admissions_total, values: 9x20}
      - {series: 'apiserver_admission_webhook_fail_open_count{name="hints.berth.dev"}', values: 0+1x20}
      - {series: berth_leader, values: 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BerthPodsWaiting"}', value: 1}
          - {labels: '{alertname="BerthLaunchesFailing"}', value: 1}
          - {labels: '{alertname="BerthCertificateExpiring"}', value: 1}
          - {labels: '{alertname="BerthWebhookBypassed"}', value: 1}
          - {labels: '{alertname="BerthHasNoLeader"}', value: 1}

  - name: berth is gone
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="BerthWebhookBypassed"}', value: 1}
          - {labels: '{alertname="BerthHasNoLeader"}', value: 1}

  - name: shadow mode
    interval: 1m
    input_series:
      - {series: berth_leader, values: 1x20}
      - {series: 'berth_shadow_hourly_cost_dollars{side="present"}', values: 3x20}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 20m
        exp_samples: []
