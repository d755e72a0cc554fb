# Gauges are the same at every scheduler, so they take `max`. Counters are each scheduler's own, so they take `sum`.
groups:
  - name: tideload
    rules:
      - alert: TideloadNoScheduler
        expr: absent(tideload_workers)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No scheduler gives metrics. They or their store are away, or the scrape's token has ended.

      - alert: TideloadNoWorkers
        expr: max(tideload_workers) == 0 and on () max(tideload_tasks_ready) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Tasks are ready, and no worker is alive.

      - alert: TideloadPoolStalled
        expr: |
          max by (pool) (tideload_tasks_ready) > 0
          unless sum by (pool) (increase(tideload_start_delay_seconds_count[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The pool {{ $labels.pool }} has ready tasks and starts none. Its workers are all busy or away, or RabbitMQ is away.

      - alert: TideloadSlowStarts
        expr: histogram_quantile(0.95, sum by (pool, le) (rate(tideload_start_delay_seconds_bucket[10m]))) > 60
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Tasks of the pool {{ $labels.pool }} wait over a minute for a worker.

      - alert: TideloadTasksWaiting
        expr: max(tideload_tasks_waiting) > 1000
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} tasks wait for a limited connection, or for room in the queue."

      - alert: TideloadJobFailing
        expr: max by (job_name) (tideload_job_failing) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A run of {{ $labels.job_name }} has failed, and no later one has succeeded.

      # These two suit daily jobs. Leave others out with {job_name!~"…"}.
      - alert: TideloadNoRecentSuccess
        expr: time() - max by (job_name) (tideload_last_success_timestamp_seconds) > 26 * 3600
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} has not succeeded for 26 hours."

      - alert: TideloadWatermarkOld
        expr: max by (job_name, step, scope) (tideload_watermark_age_seconds) > 48 * 3600
        labels: { severity: warning }
        annotations:
          summary: The watermark of {{ $labels.job_name }}'s step {{ $labels.step }} is over two days old.

      # A counter appears with its first rejects already in it, which `increase` does not see.
      - alert: TideloadRejects
        expr: |
          sum by (job_name) (
            (tideload_rejects_total unless last_over_time(tideload_rejects_total[1h] offset 15m))
            or increase(tideload_rejects_total[15m])
          ) > 0
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.job_name }} has rejected rows in the last 15 minutes."
