# Prometheus alert rules. Load this file with rule_files, or set the chart's prometheusRule.enabled.
groups:
  - name: csi-unstick-controller
    rules:
      - alert: CsiUnstickVolumeStuck
        # The reason changes as a repair goes on, which must not restart the wait.
        expr: max by (job) (sum without (reason) (csi_unstick_stuck_volumes)) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Volumes have been stuck for 10 minutes. Run csi-unstick status -A.
      - alert: CsiUnstickAbsent
        expr: absent(csi_unstick_leader)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No controller is being scraped. Look at its pods.
      - alert: CsiUnstickNoLeader
        expr: max by (job) (csi_unstick_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica runs the loop, so dead nodes are not released. Run csi-unstick check.
      - alert: CsiUnstickCloudFailing
        expr: |
          sum by (job, operation) (rate(csi_unstick_cloud_requests_total{outcome!="ok"}[5m])) > 0
          unless sum by (job, operation) (rate(csi_unstick_cloud_requests_total{outcome="ok"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Every such request to the cloud fails. Run csi-unstick check.
      - alert: CsiUnstickPaused
        expr: max by (job) (csi_unstick_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Repairs have been paused for an hour. Run csi-unstick resume.
      - alert: CsiUnstickFenceBrake
        expr: max by (job) (csi_unstick_fence_brake) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: So many nodes are silent that fencing has halted. Look at the control plane and the network.
      - alert: CsiUnstickUsedForce
        # A series begins at 1, where increase() sees no change; the second half catches that.
        expr: |
          sum by (job, action) (
            increase(csi_unstick_actions_total{action=~"force_detach|fence", outcome="ok"}[15m]) > 0
            or (
              csi_unstick_actions_total{action=~"force_detach|fence", outcome="ok"}
              unless csi_unstick_actions_total offset 15m
            )
          )
        labels: {severity: info}
        annotations:
          summary: A volume was detached by force, or a machine was stopped. Check the file system.
  - name: csi-unstick-node
    rules:
      - alert: CsiUnstickMountBroken
        expr: csi_unstick_mounts{health=~"dead|hung"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A mount has been dead or hung for 5 minutes. The Events of the node's pods say what to do.
      - alert: CsiUnstickPodNeedsRestart
        expr: csi_unstick_pods_needing_restart > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A pod has been left on a broken mount for 5 minutes, and cannot be evicted. Run csi-unstick status -A.
