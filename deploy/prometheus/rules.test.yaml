rule_files: [rules.yaml]

tests:
  - name: a healthy cluster raises nothing
    interval: 1m
    input_series:
      - { series: 'tideload_workers{instance="a"}', values: 2x120 }
      - { series: 'tideload_tasks_ready{instance="a",pool="default"}', values: 3x120 }
      # Added up, these two would be over the limit.
      - { series: 'tideload_tasks_waiting{instance="a"}', values: 600x120 }
      - { series: 'tideload_tasks_waiting{instance="b"}', values: 600x120 }
      - { series: 'tideload_start_delay_seconds_count{instance="a",pool="default"}', values: 0+5x120 }
      - { series: 'tideload_start_delay_seconds_bucket{instance="a",pool="default",le="2"}', values: 0+5x120 }
      - { series: 'tideload_start_delay_seconds_bucket{instance="a",pool="default",le="+Inf"}', values: 0+5x120 }
      - { series: 'tideload_last_success_timestamp_seconds{instance="a",job_name="nightly"}', values: 0x120 }
      - { series: 'tideload_watermark_age_seconds{instance="a",job_name="nightly",step="orders"}', values: 0+60x120 }
      - { series: 'tideload_rejects_total{instance="a",job_name="nightly"}', values: 7x120 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 2h, exp_samples: [] }

  - name: no scheduler
    alert_rule_test:
      - alertname: TideloadNoScheduler
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No scheduler gives metrics. They or their store are away, or the scrape's token has ended.

  - name: no workers matters once there is work
    interval: 1m
    input_series:
      - { series: 'tideload_workers{instance="a"}', values: 0x40 }
      - { series: 'tideload_tasks_ready{instance="a",pool="erp"}', values: _x10 4x30 }
    alert_rule_test:
      - { alertname: TideloadNoWorkers, eval_time: 9m, exp_alerts: [] }
      - alertname: TideloadNoWorkers
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "Tasks are ready, and no worker is alive." }
      - alertname: TideloadPoolStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, pool: erp }
            exp_annotations:
              summary: The pool erp has ready tasks and starts none. Its workers are all busy or away, or RabbitMQ is away.

  - name: two schedulers raise one alert of each kind
    interval: 1m
    input_series:
      - { series: 'tideload_workers{instance="a"}', values: 2x40 }
      - { series: 'tideload_job_failing{instance="a",job_name="nightly"}', values: 1x40 }
      - { series: 'tideload_job_failing{instance="b",job_name="nightly"}', values: 1x40 }
      - { series: 'tideload_tasks_waiting{instance="a"}', values: 2000x40 }
      - { series: 'tideload_tasks_waiting{instance="b"}', values: 2000x40 }
      - { series: 'tideload_last_success_timestamp_seconds{instance="a",job_name="nightly"}', values: -100000x40 }
      - { series: 'tideload_last_success_timestamp_seconds{instance="b",job_name="nightly"}', values: -100000x40 }
      - { series: 'tideload_watermark_age_seconds{instance="a",job_name="nightly",step="orders"}', values: 200000x40 }
      - { series: 'tideload_watermark_age_seconds{instance="b",job_name="nightly",step="orders"}', values: 200000x40 }
      - { series: 'tideload_start_delay_seconds_bucket{instance="a",pool="erp",le="60"}', values: 0x40 }
      - { series: 'tideload_start_delay_seconds_bucket{instance="a",pool="erp",le="300"}', values: 0+1x40 }
      - { series: 'tideload_start_delay_seconds_bucket{instance="a",pool="erp",le="+Inf"}', values: 0+1x40 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{alertname="TideloadJobFailing"}', value: 1 }
          - { labels: '{alertname="TideloadNoRecentSuccess"}', value: 1 }
          - { labels: '{alertname="TideloadSlowStarts"}', value: 1 }
          - { labels: '{alertname="TideloadTasksWaiting"}', value: 1 }
          - { labels: '{alertname="TideloadWatermarkOld"}', value: 1 }

  - name: a job's first rejects count, and so do later ones
    interval: 1m
    input_series:
      - { series: 'tideload_rejects_total{instance="a",job_name="nightly"}', values: _x5 3x40 9x10 }
    alert_rule_test:
      - alertname: TideloadRejects
        eval_time: 10m
        exp_alerts: &rejected
          - exp_labels: { severity: info, job_name: nightly }
            exp_annotations: { summary: nightly has rejected rows in the last 15 minutes. }
      - { alertname: TideloadRejects, eval_time: 40m, exp_alerts: [] }
      - { alertname: TideloadRejects, eval_time: 50m, exp_alerts: *rejected }
