# Every replica reports the same groups and hosts, so each rule aggregates over replicas.
groups:
  - name: pve-autoscaler
    rules:
      - alert: PveAutoscalerPoolBlocked
        expr: max by (cluster, pool) (pve_autoscaler_pool_blocked) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.pool }} cannot grow on any host."
          description: "Run `pve-autoscaler status {{ $labels.pool }}` for each host's limit and what to change."
          runbook_url: "docs/troubleshooting.md#pool-blocked"

      # A pool does not mind one full host, so its groups are left to the rule above.
      - alert: PveAutoscalerGroupBlocked
        expr: |
          max by (cluster, group, limit) (pve_autoscaler_group_blocked) == 1
          unless on (cluster, group)
          pve_autoscaler_group_pool
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.group }} cannot grow because of the limit {{ $labels.limit }}."
          description: "Run `pve-autoscaler status {{ $labels.group }}` for the arithmetic and what to change."
          runbook_url: "docs/troubleshooting.md#group-blocked"

      - alert: PveAutoscalerPveStale
        expr: |
          max by (cluster, host) (pve_autoscaler_host_reading_age_seconds) > 120
          or
          min by (cluster, host) (pve_autoscaler_host_up) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "There is no fresh reading of the PVE host {{ $labels.host }}."
          description: "By default its groups do not grow without one. Check the host, the API token and the certificate."
          runbook_url: "docs/troubleshooting.md#pve-stale"

      - alert: PveAutoscalerProviderIDMismatch
        expr: max by (cluster, group, code) (pve_autoscaler_problems{code=~"provider-id-mismatch|provider-id-missing"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A Node of {{ $labels.group }} does not have its Machine's providerID."
          description: "Cluster API cannot match the two. Run `pve-autoscaler doctor` for the fix."
          runbook_url: "docs/troubleshooting.md#providerid-mismatch"

      # One failure that is cleaned up leaves the window before `for` runs out.
      # One that stays, or that keeps coming back, does not.
      - alert: PveAutoscalerFailingMachines
        expr: max by (cluster, group) (max_over_time(pve_autoscaler_problems{code="machine-failed"}[15m])) > 0
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "Machines of {{ $labels.group }} keep failing, or one stays failed."
          description: "Run `pve-autoscaler status {{ $labels.group }}`, and read the conditions of its ProxmoxMachines."
          runbook_url: "docs/troubleshooting.md#failing-machines"

      - alert: PveAutoscalerMachinesNotJoining
        expr: max by (cluster, group, code) (max_over_time(pve_autoscaler_problems{code=~"never-joined|never-started"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "VMs of {{ $labels.group }} are made and do not become Nodes."
          description: "Run `pve-autoscaler status {{ $labels.group }}` for the likely causes."
          runbook_url: "docs/troubleshooting.md#machines-that-do-not-join"

      - alert: PveAutoscalerHalted
        expr: max by (cluster, code) (pve_autoscaler_problems{code=~"unready-nodes|autoscaler-halted"}) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Too many Nodes are unready, so no node is added or removed."
          description: "Run `pve-autoscaler doctor` to see whose brake is on."
          runbook_url: "docs/troubleshooting.md#many-unready-nodes"

      # Each replaced Machine changes the count. An upgrade that its operator has paused is not stuck.
      - alert: PveAutoscalerUpgradeStuck
        expr: |
          max by (cluster, pool) (pve_autoscaler_pool_outdated_machines) > 0
          and
          max by (cluster, pool) (changes(pve_autoscaler_pool_outdated_machines[15m])) == 0
          unless
          max by (cluster, pool) (pve_autoscaler_pool_upgrade_waiting{reason="operator"}) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The upgrade of pool {{ $labels.pool }} has stopped replacing Machines."
          description: "Run `pve-autoscaler status` to see what it waits for."
          runbook_url: "docs/troubleshooting.md#upgrade-stuck"

      # Longer than a host takes to be drained, rebooted and rebalanced.
      - alert: PveAutoscalerPoolConcentrated
        expr: max by (cluster, group) (pve_autoscaler_problems{code="pool-concentrated"}) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The loss of one host would more than halve pool {{ $labels.group }}."
          description: "Run `pve-autoscaler rebalance {{ $labels.group }}`, or give the pool a pool-max-skew."
          runbook_url: "docs/troubleshooting.md#pool-concentrated"

      # A standby replica reports 0. The window keeps this firing for a while after the pods have gone.
      - alert: PveAutoscalerCANotCalling
        expr: time() - max by (cluster) (max_over_time(pve_autoscaler_last_refresh_timestamp_seconds[1h])) > 300
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "cluster-autoscaler is not calling pve-autoscaler."
          description: "No node is added or removed. Check cluster-autoscaler's log, and who holds its lease."
          runbook_url: "docs/troubleshooting.md#ca-not-calling"
