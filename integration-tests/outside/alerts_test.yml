# For `promtool test rules`: every alert fires for the sick server, and none for the well one.
rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="sick-shardline", instance="sick"}', values: 0x30}
      - {series: 'shardline_ready{job="sick-shardline", instance="sick"}', values: 0x30}
      - {series: 'shardline_missing_hosts{job="sick-shardline", instance="sick"}', values: 1x30}
      - {series: 'shardline_restarts_total{job="sick-shardline", instance="sick"}', values: 0+1x30}
      - {series: 'tgi_request_count{job="sick-shardline", instance="sick"}', values: 0+100x30}
      - {series: 'tgi_request_success{job="sick-shardline", instance="sick"}', values: 0+50x30}
      - {series: 'tgi_request_failure{job="sick-shardline", instance="sick", err="generation"}', values: 0+2x30}
      - {series: 'tgi_request_failure{job="sick-shardline", instance="sick", err="overloaded"}', values: 0+9x30}
      - {series: 'shardline_first_token_duration_bucket{job="sick-shardline", instance="sick", le="5"}', values: 0+50x30}
      - {series: 'shardline_first_token_duration_bucket{job="sick-shardline", instance="sick", le="60"}', values: 0+99x30}
      - {series: 'shardline_first_token_duration_bucket{job="sick-shardline", instance="sick", le="+Inf"}', values: 0+99x30}
      - {series: 'shardline_preemptions_total{job="sick-shardline", instance="sick"}', values: 0+9x30}
      - {series: 'up{job="well-shardline", instance="well"}', values: 1x30}
      - {series: 'shardline_ready{job="well-shardline", instance="well"}', values: 1x30}
      - {series: 'shardline_missing_hosts{job="well-shardline", instance="well"}', values: 0x30}
      - {series: 'shardline_restarts_total{job="well-shardline", instance="well"}', values: 1x30}
      - {series: 'tgi_request_count{job="well-shardline", instance="well"}', values: 0+100x30}
      - {series: 'tgi_request_success{job="well-shardline", instance="well"}', values: 0+99x30}
      - {series: 'tgi_request_failure{job="well-shardline", instance="well", err="generation"}', values: 1x30}
      - {series: 'tgi_request_failure{job="well-shardline", instance="well", err="overloaded"}', values: 0+1x30}
      - {series: 'shardline_first_token_duration_bucket{job="well-shardline", instance="well", le="5"}', values: 0+99x30}
      - {series: 'shardline_first_token_duration_bucket{job="well-shardline", instance="well", le="60"}', values: 0+99x30}
      - {series: 'shardline_first_token_duration_bucket{job="well-shardline", instance="well", le="+Inf"}', values: 0+99x30}
      - {series: 'shardline_preemptions_total{job="well-shardline", instance="well"}', values: 0+1x30}
    alert_rule_test:
      - alertname: ShardlineDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: sick-shardline, instance: sick}
            exp_annotations:
              summary: sick does not answer; its last log line says why
      - alertname: ShardlineNotReady
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: sick-shardline, instance: sick}
            exp_annotations:
              summary: sick is not serving; its /health says why
      - alertname: ShardlineHostMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: sick-shardline, instance: sick}
            exp_annotations:
              summary: sick is waiting for a host; its /health says which
      - alertname: ShardlineRestartingOften
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: sick-shardline, instance: sick}
            exp_annotations:
              summary: sick keeps restarting its shards; its log names the rank
      - alertname: ShardlineAnswersFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: sick-shardline}
            exp_annotations:
              summary: Over 1% of the requests to sick-shardline fail through no fault of theirs
      - alertname: ShardlineOverloaded
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: sick-shardline}
            exp_annotations:
              summary: sick-shardline turns away over 5% of its requests; add replicas
      - alertname: ShardlineSlowToStart
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: sick-shardline}
            exp_annotations:
              summary: One in twenty requests to sick-shardline waits over 10 s for its first token
      - alertname: ShardlineCacheTooSmall
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: sick-shardline, instance: sick}
            exp_annotations:
              summary: sick recomputes over 10% of its answers; give it memory, or smaller batches
