# Prometheus rules for agents that run with --listen, scraped as the job "tidemark".
# Every agent reports the whole deployment, so give each deployment a job of its own.
groups:
  - name: tidemark
    rules:
      - alert: TidemarkNoHealthyAgent
        expr: absent(tidemark_agent_healthy{job="tidemark"} == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No agent is running and in reach of a majority
      - alert: TidemarkNoBackup
        expr: max by (job) (tidemark_agents) unless max by (job) (tidemark_last_backup_timestamp_seconds)
        for: 26h
        labels: { severity: critical }
        annotations:
          summary: The deployment has no good backup
      - alert: TidemarkBackupIsOld
        expr: time() - max by (job, selection) (tidemark_last_backup_timestamp_seconds) > 26 * 3600
        labels: { severity: critical }
        annotations:
          summary: "The last good backup of {{ $labels.selection }} is more than 26 hours old"
      - alert: TidemarkOplogLags
        expr: >
          time() - max by (job) (tidemark_restorable_until_timestamp_seconds) > 300
          and on (job) max by (job) (tidemark_follow_enabled) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The last 5 minutes cannot be restored
      - alert: TidemarkRestoreIsBlocked
        expr: max by (job) (tidemark_repository_alarms) > 0
        for: 1h
        labels: { severity: critical }
        annotations:
          summary: A restore of the latest state would be refused; tidemark status has the reason
      - alert: TidemarkJobFailed
        expr: max by (job, kind, schedule) (tidemark_last_job_failed) == 1
        labels: { severity: warning }
        annotations:
          summary: "The last {{ $labels.kind }}{{ with $labels.schedule }} of the schedule {{ . }}{{ end }} failed; tidemark status has the reason"
      - alert: TidemarkQueueIsStuck
        expr: max by (job) (tidemark_queue_wait_seconds) > 6 * 3600
        labels: { severity: warning }
        annotations:
          summary: A job has been due for more than 6 hours
      - alert: TidemarkRepositoryOutOfReach
        expr: time() - max by (job) (tidemark_repository_read_timestamp_seconds) > 600
        labels: { severity: warning }
        annotations:
          summary: No agent has read the repository for 10 minutes
      - alert: TidemarkStandbyIsBehind
        expr: time() - max by (job, target) (tidemark_standby_point_timestamp_seconds + tidemark_standby_delay_seconds) > 900
        labels: { severity: warning }
        annotations:
          summary: "The standby on {{ $labels.target }} is more than 15 minutes late"
