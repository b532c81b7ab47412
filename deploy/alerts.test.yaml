# promtool test rules deploy/alerts.test.yaml
rule_files:
  - helm/pve-autoscaler/files/alerts.yaml
evaluation_interval: 1m

tests:
  - name: a blocked group alerts once, however many replicas see it
    interval: 1m
    input_series:
      - series: pve_autoscaler_group_blocked{cluster="lab1", pod="a", group="full", limit="reservable-memory"}
        values: 1x40
      - series: pve_autoscaler_group_blocked{cluster="lab1", pod="b", group="full", limit="reservable-memory"}
        values: 1x40
      - series: pve_autoscaler_group_blocked{cluster="lab1", pod="a", group="full", limit="storage"}
        values: 0x40
      - series: pve_autoscaler_group_blocked{cluster="lab1", pod="a", group="recovers", limit="ip-pool"}
        values: 1x20 0x19
    alert_rule_test:
      - {alertname: PveAutoscalerGroupBlocked, eval_time: 29m, exp_alerts: []}
      - alertname: PveAutoscalerGroupBlocked
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: lab1, group: full, limit: reservable-memory}
            exp_annotations:
              summary: full cannot grow because of the limit reservable-memory.
              description: Run `pve-autoscaler status full` for the arithmetic and what to change.
              runbook_url: docs/troubleshooting.md#group-blocked

  - name: a host alerts when its reading is old or it was never read
    interval: 1m
    input_series:
      - series: pve_autoscaler_host_reading_age_seconds{cluster="lab1", host="fresh"}
        values: 5x20
      - series: pve_autoscaler_host_up{cluster="lab1", host="fresh"}
        values: 1x5 0 1x13
      - series: pve_autoscaler_host_reading_age_seconds{cluster="lab1", host="old"}
        values: 0+60x20
      - series: pve_autoscaler_host_up{cluster="lab1", host="old"}
        values: 1x20
      - series: pve_autoscaler_host_up{cluster="lab1", host="unread"}
        values: 0x20
    alert_rule_test:
      - {alertname: PveAutoscalerPveStale, eval_time: 4m, exp_alerts: []}
      - alertname: PveAutoscalerPveStale
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: lab1, host: old}
            exp_annotations:
              summary: There is no fresh reading of the PVE host old.
              description: By default its groups do not grow without one. Check the host, the API token and the certificate.
              runbook_url: docs/troubleshooting.md#pve-stale
          - exp_labels: {severity: warning, cluster: lab1, host: unread}
            exp_annotations:
              summary: There is no fresh reading of the PVE host unread.
              description: By default its groups do not grow without one. Check the host, the API token and the certificate.
              runbook_url: docs/troubleshooting.md#pve-stale

  - name: a wrong or missing providerID alerts, but not while a Node starts
    interval: 1m
    input_series:
      - series: pve_autoscaler_problems{cluster="lab1", group="workers", code="provider-id-mismatch"}
        values: 2x15
      - series: pve_autoscaler_problems{cluster="lab2", group="workers", code="provider-id-missing"}
        values: 1x15
      - series: pve_autoscaler_problems{cluster="lab1", group="starting", code="provider-id-missing"}
        values: 1 1 stale
      - series: pve_autoscaler_problems{cluster="lab1", group="other", code="machine-failed"}
        values: 1x15
    alert_rule_test:
      - {alertname: PveAutoscalerProviderIDMismatch, eval_time: 9m, exp_alerts: []}
      - alertname: PveAutoscalerProviderIDMismatch
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: lab1, group: workers, code: provider-id-mismatch}
            exp_annotations: &provider-id
              summary: A Node of workers does not have its Machine's providerID.
              description: Cluster API cannot match the two. Run `pve-autoscaler doctor` for the fix.
              runbook_url: docs/troubleshooting.md#providerid-mismatch
          - exp_labels: {severity: warning, cluster: lab2, group: workers, code: provider-id-missing}
            exp_annotations: *provider-id

  - name: repeated failures alert, and a single one does not
    interval: 1m
    input_series:
      - series: pve_autoscaler_problems{cluster="lab1", group="once", code="machine-failed"}
        values: 1 stale
      - series: pve_autoscaler_problems{cluster="lab1", group="again", code="machine-failed"}
        values: 1 stale _x4 1 stale _x9 1 stale
    alert_rule_test:
      - {alertname: PveAutoscalerFailingMachines, eval_time: 19m, exp_alerts: []}
      - alertname: PveAutoscalerFailingMachines
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: lab1, group: again}
            exp_annotations:
              summary: Machines of again keep failing, or one stays failed.
              description: Run `pve-autoscaler status again`, and read the conditions of its ProxmoxMachines.
              runbook_url: docs/troubleshooting.md#failing-machines
      - {alertname: PveAutoscalerFailingMachines, eval_time: 40m, exp_alerts: []}

  - name: silence from cluster-autoscaler alerts, and a standby replica does not
    interval: 1m
    input_series:
      - series: pve_autoscaler_last_refresh_timestamp_seconds{cluster="sound", pod="leader"}
        values: 0+60x30
      - series: pve_autoscaler_last_refresh_timestamp_seconds{cluster="sound", pod="standby"}
        values: 0x30
      - series: pve_autoscaler_last_refresh_timestamp_seconds{cluster="stopped", pod="leader"}
        values: 0+60x5 300x24
      - series: pve_autoscaler_last_refresh_timestamp_seconds{cluster="never", pod="standby"}
        values: 0x30
      - series: pve_autoscaler_last_refresh_timestamp_seconds{cluster="gone", pod="leader"}
        values: 0+60x5 stale
    alert_rule_test:
      - {alertname: PveAutoscalerCANotCalling, eval_time: 9m, exp_alerts: []}
      - alertname: PveAutoscalerCANotCalling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: stopped}
            exp_annotations: &silent
              summary: cluster-autoscaler is not calling pve-autoscaler.
              description: No node is added or removed. Check cluster-autoscaler's log, and who holds its lease.
              runbook_url: docs/troubleshooting.md#ca-not-calling
          - exp_labels: {severity: critical, cluster: never}
            exp_annotations: *silent
          - exp_labels: {severity: critical, cluster: gone}
            exp_annotations: *silent

  - name: VMs that keep not joining alert, and one slow boot does not
    interval: 1m
    input_series:
      - series: pve_autoscaler_problems{cluster="lab1", group="slow", code="never-joined"}
        values: 1 1 stale
      - series: pve_autoscaler_problems{cluster="lab1", group="broken", code="never-started"}
        values: 1x4 stale _x1 1x9
    alert_rule_test:
      - alertname: PveAutoscalerMachinesNotJoining
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: lab1, group: broken, code: never-started}
            exp_annotations:
              summary: VMs of broken are made and do not become Nodes.
              description: Run `pve-autoscaler status broken` for the likely causes.
              runbook_url: docs/troubleshooting.md#machines-that-do-not-join

  - name: a brake that is on alerts once, and one that only may be does not
    interval: 1m
    input_series:
      - series: pve_autoscaler_problems{cluster="lab1", group="a", code="unready-nodes"}
        values: 1x9
      - series: pve_autoscaler_problems{cluster="lab1", group="b", code="unready-nodes"}
        values: 1x9
      - series: pve_autoscaler_problems{cluster="lab2", code="autoscaler-may-halt"}
        values: 1x9
    alert_rule_test:
      - alertname: PveAutoscalerHalted
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: lab1, code: unready-nodes}
            exp_annotations:
              summary: Too many Nodes are unready, so no node is added or removed.
              description: Run `pve-autoscaler doctor` to see whose brake is on.
              runbook_url: docs/troubleshooting.md#many-unready-nodes

  - name: an upgrade alerts only if it neither moves nor is paused
    interval: 1m
    input_series:
      - series: pve_autoscaler_pool_outdated_machines{cluster="lab1", pool="stuck"}
        values: 0 8 7x60
      - series: pve_autoscaler_pool_outdated_machines{cluster="lab1", pool="slow"}
        values: 0 8x19 7x19 6x19
      - series: pve_autoscaler_pool_outdated_machines{cluster="lab1", pool="paused"}
        values: 0 8x60
      - series: pve_autoscaler_pool_upgrade_waiting{cluster="lab1", pool="paused", reason="operator"}
        values: 0 1x60
      - series: pve_autoscaler_pool_outdated_machines{cluster="lab1", pool="idle"}
        values: 0x60
    alert_rule_test:
      - alertname: PveAutoscalerUpgradeStuck
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: lab1, pool: stuck}
            exp_annotations:
              summary: The upgrade of pool stuck has stopped replacing Machines.
              description: Run `pve-autoscaler status` to see what it waits for.
              runbook_url: docs/troubleshooting.md#upgrade-stuck

  - name: a pool on one host alerts, but not for the time of a reboot
    interval: 1m
    input_series:
      - series: pve_autoscaler_problems{cluster="lab1", group="piled", code="pool-concentrated"}
        values: 1x70
      - series: pve_autoscaler_problems{cluster="lab1", group="rebooting", code="pool-concentrated"}
        values: 1x30 stale
    alert_rule_test:
      - alertname: PveAutoscalerPoolConcentrated
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: lab1, group: piled}
            exp_annotations:
              summary: The loss of one host would more than halve pool piled.
              description: Run `pve-autoscaler rebalance piled`, or give the pool a pool-max-skew.
              runbook_url: docs/troubleshooting.md#pool-concentrated

  - name: a pool alerts when it cannot grow, and not for one full host
    interval: 1m
    input_series:
      - series: pve_autoscaler_group_blocked{cluster="lab1", group="roomy-pv1", limit="free-memory"}
        values: 1x50
      - series: pve_autoscaler_group_pool{cluster="lab1", group="roomy-pv1", pool="roomy"}
        values: 1x50
      - series: pve_autoscaler_pool_blocked{cluster="lab1", pool="roomy"}
        values: 0x50
      - series: pve_autoscaler_pool_blocked{cluster="lab1", pool="full"}
        values: 1x35 0x14
    alert_rule_test:
      - {alertname: PveAutoscalerGroupBlocked, eval_time: 31m, exp_alerts: []}
      - alertname: PveAutoscalerPoolBlocked
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: lab1, pool: full}
            exp_annotations:
              summary: Pool full cannot grow on any host.
              description: Run `pve-autoscaler status full` for each host's limit and what to change.
              runbook_url: docs/troubleshooting.md#pool-blocked
      - {alertname: PveAutoscalerPoolBlocked, eval_time: 40m, exp_alerts: []}
