# For `promtool test rules`. Each case lists all that fires, so it also shows what stays quiet.
rule_files: [../../../deploy/chart/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy pair, with some throttling and plain detaches
    interval: 1m
    input_series:
      - {series: 'csi_unstick_leader{job="c", instance="a"}', values: 1x70}
      - {series: 'csi_unstick_leader{job="c", instance="b"}', values: 0x70}
      - {series: 'csi_unstick_paused{job="c"}', values: 0x70}
      - {series: 'csi_unstick_fence_brake{job="c"}', values: 0x70}
      - {series: 'csi_unstick_cloud_requests_total{job="c", outcome="ok"}', values: 0+3x70}
      - {series: 'csi_unstick_cloud_requests_total{job="c", outcome="throttled"}', values: 0+1x70}
      - {series: 'csi_unstick_actions_total{job="c", action="detach", outcome="ok"}', values: 0+1x70}
      - {series: 'csi_unstick_mounts{health="healthy"}', values: 4x70}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples: []
  - name: a volume stays stuck while its reason changes
    interval: 1m
    input_series:
      - {series: 'csi_unstick_leader{job="c", instance="a"}', values: 1x70}
      - {series: 'csi_unstick_stuck_volumes{job="c", reason="plain_pending"}', values: 1x5 stale}
      - {series: 'csi_unstick_stuck_volumes{job="c", reason="holder_may_write"}', values: _x6 1x6 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="CsiUnstickVolumeStuck"}', value: 1}
      - expr: *firing
        eval_time: 14m
        exp_samples: []
  - name: no replica leads, and then none is scraped
    interval: 1m
    input_series:
      - {series: 'csi_unstick_leader{job="c", instance="a"}', values: 0x9 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="CsiUnstickNoLeader"}', value: 1}
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="CsiUnstickAbsent"}', value: 1}
  - name: reads work, and every detach is denied
    interval: 1m
    input_series:
      - {series: 'csi_unstick_leader{job="c", instance="a"}', values: 1x70}
      - {series: 'csi_unstick_cloud_requests_total{job="c", operation="read", outcome="ok"}', values: 0+3x20}
      - {series: 'csi_unstick_cloud_requests_total{job="c", operation="detach", outcome="denied"}', values: 0+1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="CsiUnstickCloudFailing"}', value: 1}
  - name: the brake is on, and the pause is forgotten
    interval: 1m
    input_series:
      - {series: 'csi_unstick_leader{job="c", instance="a"}', values: 1x70}
      - {series: 'csi_unstick_paused{job="c"}', values: 1x70}
      - {series: 'csi_unstick_fence_brake{job="c"}', values: 1x9 0x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="CsiUnstickFenceBrake"}', value: 1}
      - expr: *firing
        eval_time: 59m
        exp_samples: []
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - {labels: '{alertname="CsiUnstickPaused"}', value: 1}
  - name: the first force is seen, and so is the second
    interval: 1m
    input_series:
      - {series: 'csi_unstick_leader{job="c", instance="a"}', values: 1x70}
      - {series: 'csi_unstick_actions_total{job="c", action="force_detach", outcome="ok"}', values: _x5 1x29 2x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="CsiUnstickUsedForce"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 36m
        exp_samples:
          - {labels: '{alertname="CsiUnstickUsedForce"}', value: 1}
      - expr: *firing
        eval_time: 60m
        exp_samples: []
  - name: a dead mount is repaired, and a hung one stays
    interval: 1m
    input_series:
      - {series: 'csi_unstick_leader{job="c", instance="a"}', values: 1x70}
      - {series: 'csi_unstick_mounts{health="dead"}', values: 1x2 0x9}
      - {series: 'csi_unstick_mounts{health="hung"}', values: 1x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="CsiUnstickMountBroken"}', value: 1}
  - name: the mounts are repaired, and one pod is evicted in time while another stays until it is deleted
    interval: 1m
    input_series:
      - {series: 'csi_unstick_leader{job="c", instance="a"}', values: 1x70}
      - {series: 'csi_unstick_mounts{health="dead"}', values: 1 0x70}
      - {series: 'csi_unstick_pods_needing_restart{instance="a"}', values: 1x2 0x70}
      - {series: 'csi_unstick_pods_needing_restart{instance="b"}', values: 1x65 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="CsiUnstickPodNeedsRestart"}', value: 1}
      - expr: *firing
        eval_time: 67m
        exp_samples: []
