# The two latency thresholds suit chat on a GPU. Set them to what you promise.
groups:
  - name: shardline
    rules:
      - alert: ShardlineDown
        expr: absent(up{job="shardline"} == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No server answers. The last line of its log names the cause.

      - alert: ShardlineNotReady
        expr: shardline_ready == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is still restarting its shard, and its requests wait."

      - alert: ShardlineShardKeepsDying
        expr: increase(shardline_shard_restarts_total[30m]) > 2.5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} restarted its shard three times or more in 30 minutes. Its log says why."

      - alert: ShardlineRequestsFail
        expr: >
          sum by (job) (rate(tgi_request_failure{err=~"generation|incomplete"}[5m]))
          / sum by (job) (rate(tgi_request_count[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail through no fault of their clients."

      - alert: ShardlineOverloaded
        expr: >
          sum by (job) (rate(tgi_request_failure{err="overloaded"}[5m]))
          / sum by (job) (rate(tgi_request_count[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 429. Add replicas."

      - alert: ShardlineCacheTooSmall
        expr: rate(shardline_preemptions_total[5m]) / rate(tgi_request_success[5m]) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps recomputing requests. Add memory, or lower --max-batch-size."

      - alert: ShardlineSlowFirstToken
        expr: histogram_quantile(0.95, sum by (job, le) (rate(shardline_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in twenty waits over 5 s for its first token. Add replicas.

      - alert: ShardlineSlowStreams
        expr: histogram_quantile(0.95, sum by (job, le) (rate(shardline_time_between_tokens_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One token in twenty takes over 0.5 s. Lower --max-batch-prefill-tokens, or add replicas.
