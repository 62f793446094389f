# Unit tests of the alert rules, for `promtool test rules`. A check with no exp_alerts expects silence.
rule_files: [../../deploy/alerts.yml]
tests:
  - name: one healthy agent is enough
    interval: 1m
    input_series:
      - { series: 'tidemark_agent_healthy{job="tidemark",instance="a"}', values: 0+0x30 }
      - { series: 'tidemark_agent_healthy{job="tidemark",instance="b"}', values: 1+0x10 0+0x19 }
    alert_rule_test:
      - alertname: TidemarkNoHealthyAgent
        eval_time: 14m
      - alertname: TidemarkNoHealthyAgent
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No agent is running and in reach of a majority
  - name: a new deployment has a day for its first backup
    interval: 1m
    input_series:
      - { series: 'tidemark_agents{job="tidemark"}', values: 1+0x1620 }
    alert_rule_test:
      - alertname: TidemarkNoBackup
        eval_time: 25h
      - alertname: TidemarkNoBackup
        eval_time: 27h
        exp_alerts:
          - exp_labels: { job: tidemark, severity: critical }
            exp_annotations:
              summary: The deployment has no good backup
  - name: a backup grows old
    interval: 1m
    input_series:
      - { series: 'tidemark_agents{job="tidemark"}', values: 1+0x1620 }
      - { series: 'tidemark_last_backup_timestamp_seconds{job="tidemark",selection="everything"}', values: 0+0x1620 }
    alert_rule_test:
      - alertname: TidemarkNoBackup
        eval_time: 27h
      - alertname: TidemarkBackupIsOld
        eval_time: 25h
      - alertname: TidemarkBackupIsOld
        eval_time: 27h
        exp_alerts:
          - exp_labels: { job: tidemark, severity: critical, selection: everything }
            exp_annotations:
              summary: The last good backup of everything is more than 26 hours old
  - name: the oplog lags only while capture is on
    interval: 1m
    input_series:
      - { series: 'tidemark_restorable_until_timestamp_seconds{job="tidemark"}', values: 0+60x10 600+0x50 }
      - { series: 'tidemark_follow_enabled{job="tidemark"}', values: 1+0x30 0+0x30 }
    alert_rule_test:
      - alertname: TidemarkOplogLags
        eval_time: 15m
      - alertname: TidemarkOplogLags
        eval_time: 25m
        exp_alerts:
          - exp_labels: { job: tidemark, severity: critical }
            exp_annotations:
              summary: The last 5 minutes cannot be restored
      - alertname: TidemarkOplogLags
        eval_time: 40m
  - name: an alarm that lasts
    interval: 1m
    input_series:
      - { series: 'tidemark_repository_alarms{job="tidemark"}', values: 1+0x70 }
    alert_rule_test:
      - alertname: TidemarkRestoreIsBlocked
        eval_time: 30m
      - alertname: TidemarkRestoreIsBlocked
        eval_time: 65m
        exp_alerts:
          - exp_labels: { job: tidemark, severity: critical }
            exp_annotations:
              summary: A restore of the latest state would be refused; tidemark status has the reason
  - name: another schedule clears nothing
    interval: 1m
    input_series:
      - { series: 'tidemark_last_job_failed{job="tidemark",kind="backup",schedule="nightly"}', values: 0 1+0x9 }
      - { series: 'tidemark_last_job_failed{job="tidemark",kind="backup",schedule="hourly"}', values: 0+0x10 }
    alert_rule_test:
      - alertname: TidemarkJobFailed
        eval_time: 0m
      - alertname: TidemarkJobFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: tidemark, severity: warning, kind: backup, schedule: nightly }
            exp_annotations:
              summary: The last backup of the schedule nightly failed; tidemark status has the reason
  - name: a queue that does not move
    interval: 1m
    input_series:
      - { series: 'tidemark_queue_wait_seconds{job="tidemark"}', values: 0+60x420 }
    alert_rule_test:
      - alertname: TidemarkQueueIsStuck
        eval_time: 5h
      - alertname: TidemarkQueueIsStuck
        eval_time: 7h
        exp_alerts:
          - exp_labels: { job: tidemark, severity: warning }
            exp_annotations:
              summary: A job has been due for more than 6 hours
  - name: a repository that is not read
    interval: 1m
    input_series:
      - { series: 'tidemark_repository_read_timestamp_seconds{job="tidemark"}', values: 0+0x20 }
    alert_rule_test:
      - alertname: TidemarkRepositoryOutOfReach
        eval_time: 9m
      - alertname: TidemarkRepositoryOutOfReach
        eval_time: 12m
        exp_alerts:
          - exp_labels: { job: tidemark, severity: warning }
            exp_annotations:
              summary: No agent has read the repository for 10 minutes
  - name: a delayed standby that has stopped
    interval: 1m
    input_series:
      - { series: 'tidemark_standby_point_timestamp_seconds{job="tidemark",target="spare"}', values: 0+0x40 }
      - { series: 'tidemark_standby_delay_seconds{job="tidemark",target="spare"}', values: 600+0x40 }
    alert_rule_test:
      - alertname: TidemarkStandbyIsBehind
        eval_time: 24m
      - alertname: TidemarkStandbyIsBehind
        eval_time: 27m
        exp_alerts:
          - exp_labels: { job: tidemark, target: spare, severity: warning }
            exp_annotations:
              summary: The standby on spare is more than 15 minutes late
