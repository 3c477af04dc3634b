groups:
  - name: shardline
    rules:
      - alert: ShardlineDown
        expr: up{job=~".*shardline.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer; its last log line says why"

      - alert: ShardlineNotReady
        # Long enough to download and load a large model.
        expr: shardline_ready == 0
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not serving; its /health says why"

      - alert: ShardlineHostMissing
        expr: shardline_missing_hosts > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is waiting for a host; its /health says which"

      - alert: ShardlineRestartingOften
        # Clients do not notice restarts, so nobody else would report them.
        expr: increase(shardline_restarts_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting its shards; its log names the rank"

      - alert: ShardlineAnswersFailing
        expr: |
          sum by (job) (rate(tgi_request_failure{err=~"generation|incomplete|unavailable"}[5m]))
            / sum by (job) (rate(tgi_request_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.job }} fail through no fault of theirs"

      - alert: ShardlineOverloaded
        expr: |
          sum by (job) (rate(tgi_request_failure{err="overloaded"}[5m]))
            / sum by (job) (rate(tgi_request_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} turns away over 5% of its requests; add replicas"

      - alert: ShardlineSlowToStart
        expr: histogram_quantile(0.95, sum by (job, le) (rate(shardline_first_token_duration_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty requests to {{ $labels.job }} waits over 10 s for its first token"

      - alert: ShardlineCacheTooSmall
        expr: rate(shardline_preemptions_total[5m]) / rate(tgi_request_success[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} recomputes over 10% of its answers; give it memory, or smaller batches"
